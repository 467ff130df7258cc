// The entry for an official CLI that expects an extension to register itself when imported.

import { registry } from "@cotal-ai/core";
import extend from "./index.js";

extend(registry);
