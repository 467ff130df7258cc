// Teaches the official Cotal CLI to launch cotal-codex, as a harness and as `cotal connector`.
// The `cotal` object in package.json must describe exactly what is registered here.

import { spawn } from "node:child_process";
import { randomUUID } from "node:crypto";
import { existsSync, mkdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { constants, tmpdir } from "node:os";
import { join, resolve } from "node:path";

const NAME = "codex-app-server";
const DEFAULT_SERVER = "nats://127.0.0.1:4222";

// All that the peer inherits from the launcher, apart from what the operator lists in spawn.env.
const INHERITED = `
  PATH HOME USER LOGNAME SHELL TERM COLORTERM LANG LC_ALL LC_CTYPE LC_MESSAGES TZ TMPDIR TMP TEMP
  SSL_CERT_FILE XDG_CONFIG_HOME XDG_DATA_HOME XDG_STATE_HOME XDG_CACHE_HOME XDG_RUNTIME_DIR
  COTAL_HOME COTAL_CODEX_BIN CODEX_HOME OPENAI_API_KEY
`.trim().split(/\s+/);

const VARIABLES = {
  space: "COTAL_SPACE",
  name: "COTAL_NAME",
  displayName: "COTAL_DISPLAY_NAME",
  role: "COTAL_ROLE",
  id: "COTAL_ID",
  lifecycleUid: "COTAL_LIFECYCLE_UID",
  acceptedToken: "COTAL_ACCEPTED_TOKEN",
  backfillFloor: "COTAL_BACKFILL_FLOOR",
  model: "COTAL_MODEL",
  variant: "COTAL_VARIANT",
  subscribe: "COTAL_SUBSCRIBE",
  allowSubscribe: "COTAL_ALLOW_SUBSCRIBE",
  allowPublish: "COTAL_ALLOW_PUBLISH",
  capabilities: "COTAL_CAPABILITIES",
};

// Anyone who may spawn can set a launch option, so these only tune the model. One that chose a
// provider or an address would send the operator's key and code wherever its author liked.
const OPTIONS = `
  model review_model personality compact_prompt tool_output_token_limit project_doc_max_bytes
  model_reasoning_effort model_reasoning_summary model_verbosity model_context_window
  model_auto_compact_token_limit model_auto_compact_token_limit_scope
  model_post_turn_compact_threshold_percent
`.trim().split(/\s+/);

const UNSUPPORTED = {
  firstCommand: "takes no first command; use --prompt",
  resume: "cannot --resume a session; it keeps its own thread for each sender and channel",
  continueSession: "cannot continue a session; it resumes its own threads when it starts",
  reopenSession: "cannot reopen a session; it resumes its own threads when it starts",
  reasoningEvents: "publishes none of the model's reasoning",
  mcpServers: "cannot share MCP servers, which would run outside its sandbox",
  endpoints: "cannot call service endpoints; take `endpoints` out of the persona",
  modes: "has no launch modes",
  once: "cannot stop after one turn; use `cotal-codex ask`",
  askPermissions: "cannot ask the launcher for permissions; see `cotal-codex join --approvals`",
};

function refuse(reason) {
  throw new Error(`${NAME} ${reason}`);
}

function isRequested(value) {
  if (value === undefined || value === null || value === false) return false;
  return typeof value !== "object" || Object.keys(value).length > 0;
}

/** What `cotal-codex extension-path` recorded: its Python, and the operator's config folder. */
function installed() {
  return JSON.parse(readFileSync(new URL("install.json", import.meta.url), "utf8"));
}

/** The argv of `cotal-codex join`. */
function joinCommand() {
  const { python } = installed();
  if (!existsSync(python)) {
    refuse(`was installed with ${python}, which is gone; add the extension again`);
  }
  // -P keeps Python from importing out of the current folder, where the model can write.
  return [python, "-P", "-m", "connector_codex", "join"];
}

/** The refusal names no path, since an agent that spawns reads it over the mesh. */
function configFlag(name) {
  const file = join(installed().configs, `${name}.toml`);
  if (!/^[A-Za-z0-9_][A-Za-z0-9_-]*$/.test(name) || !existsSync(file)) {
    refuse(
      `has no config ${JSON.stringify(name)}; ` +
        "config=NAME chooses NAME.toml in the operator's cotal-codex config folder",
    );
  }
  return `--config=${file}`;
}

function optionFlag([key, value]) {
  if (key !== "config" && !OPTIONS.includes(key)) {
    refuse(
      `takes no launch option ${JSON.stringify(key)}; choose one of the operator's config files ` +
        `with config=NAME, or tune the model with ${OPTIONS.join(", ")}`,
    );
  }
  if (!["string", "number", "boolean"].includes(typeof value)) {
    refuse(`needs a single value for the launch option ${key}`);
  }
  if (key === "config") return configFlag(value);
  // The peer reads this as TOML, where a second line could set any other key.
  return `--opt=${key}=${/\n/.test(value) ? JSON.stringify(value) : value}`;
}

function environment(opts) {
  const extras = opts.envAllow ?? [];
  const foreign = extras.find((name) => /^COTAL_/i.test(name) && !INHERITED.includes(name));
  if (foreign) refuse(`cannot inherit ${foreign}, which describes another agent's launch`);

  const env = {};
  for (const name of [...INHERITED, ...extras]) {
    if (process.env[name] !== undefined) env[name] = process.env[name];
  }
  for (const [option, name] of Object.entries(VARIABLES)) {
    // An array becomes a comma list, and an empty one the empty string, which means "none".
    if (opts[option] !== undefined && opts[option] !== null) env[name] = String(opts[option]);
  }
  env.COTAL_EVENTS = opts.events || opts.eventsRequired ? "1" : "0";
  if (opts.configPath) env.COTAL_AGENT_FILE = resolve(opts.configPath);
  return env;
}

/** A private folder that holds `files`. The launcher deletes only a `cotal-` one in the temp root. */
function writeArtifact(files) {
  const folder = join(tmpdir(), `cotal-launch-${randomUUID()}`);
  mkdirSync(folder, { mode: 0o700 });
  try {
    for (const [name, text] of Object.entries(files)) {
      writeFileSync(join(folder, name), text, { mode: 0o600 });
    }
  } catch (error) {
    rmSync(folder, { recursive: true });
    throw error;
  }
  return folder;
}

function buildLaunch(opts) {
  for (const [option, reason] of Object.entries(UNSUPPORTED)) {
    if (isRequested(opts[option])) refuse(reason);
  }
  if (opts.creds && opts.userAuth) refuse("takes a creds file or user credentials, not both");
  // Through UTF-8, since half of a surrogate pair is not valid JSON to the peer.
  const prompt = opts.prompt == null ? undefined : Buffer.from(opts.prompt).toString();
  if (prompt?.trim() === "") refuse("cannot start on a blank --prompt");

  const [command, ...args] = joinCommand();
  args.push(...Object.entries(opts.launchOptions ?? {}).map(optionFlag));
  const env = environment(opts);
  if (opts.validateOnly) return { command: "", args: [] };

  // Written last: a refusal after this point would leave the file behind. It is always written,
  // since the peer knows by it that it was launched.
  const { servers = DEFAULT_SERVER, creds, userAuth } = opts;
  const material = { servers, creds: creds && resolve(creds), userAuth, prompt };
  if (opts.eventsRequired) material.eventsRequired = true;
  const folder = writeArtifact({ "material.json": JSON.stringify(material) });
  env.COTAL_LAUNCH_MATERIAL = join(folder, "material.json");
  return { command, args, env, artifacts: [folder] };
}

async function run({ raw: [connector, ...flags] }) {
  if (connector !== NAME) throw new Error(`usage: cotal connector ${NAME} [flags]`);
  const [command, ...args] = joinCommand();
  const peer = spawn(command, [...args, ...flags], { stdio: "inherit" });
  for (const signal of ["SIGINT", "SIGTERM"]) process.on(signal, () => peer.kill(signal));
  process.exitCode = await new Promise((done, failed) => {
    peer.once("error", failed);
    peer.once("exit", (code, signal) => done(code ?? 128 + constants.signals[signal]));
  });
}

export default function extend(host) {
  host.register({
    kind: "connector",
    name: NAME,
    supportsLaunchValidation: true,
    supportsModelVariant: true,
    supportsPrompt: true,
    eventChannel: ({ owner, actor }) => `events.${owner}.${actor}`,
    buildLaunch,
  });
  host.register({
    kind: "command",
    name: "connector",
    summary: "Join a mesh as a Codex teammate",
    usage: `cotal connector ${NAME} [flags of \`cotal-codex join\`]`,
    rawArgs: true,
    // --server and --space are the peer's own flags, and need not name a registered mesh.
    prepareMeshTarget: false,
    run,
  });
}
