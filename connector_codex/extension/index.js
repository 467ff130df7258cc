// Teaches the official Cotal CLI to launch cotal-codex, as a harness and as `cotal connector`.

import { spawn } from "node:child_process";
import { existsSync, readFileSync } from "node:fs";
import { constants } from "node:os";
import { resolve } from "node:path";
import { registry, writeLaunchArtifact } from "@cotal-ai/core";

const NAME = "codex-app-server";

// All that the peer inherits from the launcher, apart from what the operator lists in spawn.env.
const INHERITED = `
  PATH HOME USER LOGNAME SHELL TERM COLORTERM LANG LC_ALL LC_CTYPE LC_MESSAGES TZ TMPDIR TMP TEMP
  SSL_CERT_FILE XDG_CONFIG_HOME XDG_DATA_HOME XDG_STATE_HOME XDG_CACHE_HOME XDG_RUNTIME_DIR
  COTAL_HOME COTAL_CODEX_BIN CODEX_HOME OPENAI_API_KEY
`.trim().split(/\s+/);

const VARIABLES = {
  space: "COTAL_SPACE",
  name: "COTAL_NAME",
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

const UNSUPPORTED = {
  prompt: "takes no --prompt, since its answer would have no audience; spawn it, then send a DM",
  firstCommand: "takes no first command; spawn it, then send a DM",
  resume: "cannot --resume a session; it keeps its own thread for each sender and channel",
  continueSession: "cannot continue a session; it resumes its own threads when it starts",
  events: "publishes no event plane; spawn it with --no-events",
  eventsRequired: "publishes no event plane, which this mesh requires",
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

/** The argv of `cotal-codex join`, in the Python that `cotal-codex extension-path` recorded. */
function joinCommand() {
  const python = JSON.parse(readFileSync(new URL("python.json", import.meta.url), "utf8"));
  if (!existsSync(python)) {
    refuse(`was installed with ${python}, which is gone; add the extension again`);
  }
  // -P keeps Python from importing out of the current folder, where the model can write.
  return [python, "-P", "-m", "connector_codex", "join"];
}

function optionFlag([key, value]) {
  if (!/^[A-Za-z][A-Za-z0-9_-]*$/.test(key) || ["constructor", "prototype"].includes(key)) {
    refuse(`cannot take a launch option called ${JSON.stringify(key)}`);
  }
  if (!["string", "number", "boolean"].includes(typeof value)) {
    refuse(`needs a single value for the launch option ${key}`);
  }
  return `--opt=${key}=${value}`;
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
  if (opts.configPath) env.COTAL_AGENT_FILE = resolve(opts.configPath);
  return env;
}

function buildLaunch(opts) {
  for (const [option, reason] of Object.entries(UNSUPPORTED)) {
    if (isRequested(opts[option])) refuse(reason);
  }
  if (opts.creds && opts.userAuth) refuse("takes a creds file or user credentials, not both");

  const [command, ...args] = joinCommand();
  args.push(...Object.entries(opts.launchOptions ?? {}).map(optionFlag));
  const env = environment(opts);

  // Written last: a refusal after this point would leave the file behind.
  const artifacts = [];
  const { servers, creds, userAuth } = opts;
  if (servers || creds || userAuth) {
    const material = JSON.stringify({ servers, creds: creds && resolve(creds), userAuth });
    env.COTAL_LAUNCH_MATERIAL = writeLaunchArtifact(
      artifacts, "cotal-launch-", "material.json", material,
    );
  }
  return { command, args, env, artifacts };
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

registry.register({ kind: "connector", name: NAME, supportsModelVariant: true, buildLaunch });
registry.register({
  kind: "command",
  name: "connector",
  summary: "Join a mesh as a Codex teammate",
  usage: `cotal connector ${NAME} [flags of \`cotal-codex join\`]`,
  rawArgs: true,
  // --server and --space are the peer's own flags, and need not name a registered mesh.
  prepareMeshTarget: false,
  run,
});
