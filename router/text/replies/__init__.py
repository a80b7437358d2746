"""An assistant's reply as reasoning, content and tool calls: how it is parsed, and the grammars that force it."""
