"""A stand-in for the official CLI's side of an extension, under the real Node."""

import json
import shutil
from pathlib import Path

# The one export of @cotal-ai/core that a package which registers itself uses.
CORE = """
export const providers = [];
export const registry = { register: (provider) => providers.push(provider) };
"""

IMPORTING = """
import { providers } from "@cotal-ai/core";
import "cotal-codex-extension";
"""

# Under the newer contract there is no core, and the manifest must say what the factory registers.
CALLING = """
import { deepStrictEqual } from "node:assert";
import { readFileSync } from "node:fs";
import factory from "cotal-codex-extension";

const providers = [];
factory({ register: (...more) => providers.push(...more) });

const all = (kind) => providers.filter((provider) => provider.kind === kind);
const manifest = new URL("node_modules/cotal-codex-extension/package.json", import.meta.url);
deepStrictEqual(JSON.parse(readFileSync(manifest)).cotal, {
  contract: 1,
  provides: providers.map(({ kind, name }) => ({ kind, name, aliases: [] })),
  commands: all("command").map(({ name, summary, usage }) => ({ name, summary, usage })),
  connectors: all("connector").map((connector) => ({
    name: connector.name,
    requires: connector.requires ?? [],
    eventPlane: "eventChannel" in connector,
    prompts: !!connector.prompts,
    askPermissions: !!connector.supportsAskPermissions,
    reasoningEvents: !!connector.supportsReasoningEvents,
    setup: null,
  })),
  localProcesses: [],
  servicePresets: [],
});
"""

CLI = """
const find = (kind, name) => providers.find((each) => each.kind === kind && each.name === name);
const [word, ...raw] = process.argv.slice(2);
try {
  if (word === "spawn") {
    const connector = find("connector", "codex-app-server");
    const options = JSON.parse(raw[0]);
    options.validateOnly &&= connector.supportsLaunchValidation;
    if ("prompt" in options && !connector.supportsPrompt) throw new Error("it takes no prompt");
    if (options.events && options.creds) {
      const channel = connector.eventChannel({ owner: "local", actor: options.id });
      options.allowPublish = [...(options.allowPublish ?? []), channel];
    }
    console.log(JSON.stringify(connector.buildLaunch(options)));
  } else {
    await find("command", word).run({ values: {}, positionals: raw, raw });
  }
} catch (error) {
  console.error(error.message);
  process.exitCode = 2;
}
"""


class Launcher:
    def __init__(self, user):
        self.user = user
        self.prefix = user.home / "extensions"
        self.temp = user.home / "temp"
        self.program = [shutil.which("node"), self.prefix / "cli.mjs"]
        self.package = self.prefix / "node_modules/cotal-codex-extension"

    async def add_extension(self, *, factory=False):
        """As `cotal ext add` does: copy the folder, and link core in if the contract has one."""
        printed = await self.user.runs("extension-path", *["--factory"] * factory)
        shutil.copytree(Path(printed.out.strip()), self.package)
        if not factory:
            core = self.prefix / "node_modules/@cotal-ai/core"
            core.mkdir(parents=True)
            (core / "package.json").write_text('{"type": "module", "exports": "./index.js"}')
            (core / "index.js").write_text(CORE)
        (self.prefix / "cli.mjs").write_text((CALLING if factory else IMPORTING) + CLI)
        self.temp.mkdir()
        return self

    async def try_launch(self, options, env=None):
        options = json.dumps({"space": "main", "name": "codex", **options})
        env = {"TMPDIR": str(self.temp), **(env or {})}
        return await self.user.runs("spawn", options, program=self.program, env=env)

    async def build_launch(self, options, env=None):
        result = await self.try_launch(options, env)
        assert result.code == 0, result.err
        return json.loads(result.out)
