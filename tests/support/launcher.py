"""A stand-in for the official CLI's side of an extension, under the real Node."""

import json
import shutil
from pathlib import Path

# The two exports of @cotal-ai/core that the extension uses.
CORE = """
import { mkdtempSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";

const extensions = new Map();
export const registry = {
  register: (extension) => extensions.set(`${extension.kind}:${extension.name}`, extension),
  find: (key) => extensions.get(key),
};
export function writeLaunchArtifact(artifacts, prefix, file, body) {
  const folder = mkdtempSync(join(tmpdir(), prefix));
  artifacts.push(folder);
  writeFileSync(join(folder, file), body, { mode: 0o600 });
  return join(folder, file);
}
"""

CLI = """
import { registry } from "@cotal-ai/core";
import "cotal-codex-extension";

const [word, ...raw] = process.argv.slice(2);
try {
  if (word === "spawn") {
    const launch = registry.find("connector:codex-app-server").buildLaunch(JSON.parse(raw[0]));
    console.log(JSON.stringify(launch));
  } else {
    await registry.find(`command:${word}`).run({ values: {}, positionals: raw, raw });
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

    async def add_extension(self):
        """As `cotal ext add` does: copy the folder, and put core where it can import it."""
        printed = await self.user.runs("extension-path")
        shutil.copytree(Path(printed.out.strip()), self.package)
        core = self.prefix / "node_modules/@cotal-ai/core"
        core.mkdir(parents=True)
        (core / "package.json").write_text('{"type": "module", "exports": "./index.js"}')
        (core / "index.js").write_text(CORE)
        (self.prefix / "cli.mjs").write_text(CLI)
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
