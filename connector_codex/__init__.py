"""An OpenAI Codex teammate for a Cotal mesh."""
