"""The grammar of a whole reply: reasoning, and then constrained content or calls."""

from collections.abc import Sequence

from router.text.replies.arguments import Arguments
from router.text.replies.format import ReplyFormat, Stage
from router.text.replies.lark import ANY_TEXT, Rules
from router.text.replies.tools import Tool


def reply_grammar(
    form: ReplyFormat,
    stage: Stage,
    content: str,
    tools: Sequence[Tool] = (),
    must_call: bool = False,
    one_call: bool = False,
) -> str:
    """`content` is the request's own grammar, or empty for any text."""
    syntax, rules = form.syntax, Rules(form)
    may_reason = bool(syntax.reasoning) and stage in (Stage.START, Stage.REASONING)
    header = "" if stage is Stage.CONTENT else rules.fixed(syntax.before_content)
    if not (tools or may_reason or header):
        return content
    ways = []
    if not must_call:
        ways.append(f"{header} " + rules.add(f"%lark {{\n{content}\n}}" if content else ANY_TEXT))
    if tools:
        ways.append(_calls(form, rules, tools, one_call, after_text=not (must_call or content)))
    reply = rules.add(" | ".join(ways))
    if not may_reason:
        return rules.grammar(reply)
    opening, closing = syntax.reasoning
    rest = f"{rules.until(ANY_TEXT, closing)} {rules.fixed(syntax.after_reasoning)}"
    if stage is Stage.REASONING:
        return rules.grammar(f"{rest} {reply}")
    return rules.grammar(f"({rules.tag(opening)} {rest})? {reply}")


def _calls(form: ReplyFormat, rules: Rules, tools: Sequence[Tool], one_call: bool, after_text: bool) -> str:
    syntax, (before, after) = form.syntax, form.syntax.around_calls
    endings = [f"{Arguments(tool, syntax, rules).rule()} {rules.fixed(syntax.call_close)}" for tool in tools]
    endings = list(map(rules.add, endings))

    def call(openings: Sequence[str]) -> str:
        return rules.add(
            " | ".join(
                f"{rules.filled(opening, '{name}', tool.name)} {ending}"
                for tool, ending in zip(tools, endings, strict=True)
                for opening in openings
            )
        )

    openings = [before + each for each in syntax.call_open]
    # The trigger may end inside a special token, which it then takes whole.
    lead = ""
    for index, piece in enumerate(form.split(openings[0])):
        if len(lead) < len(syntax.trigger):
            lead += piece if index % 2 else piece[: len(syntax.trigger) - len(lead)]
    if not lead:
        start = ""
    elif after_text:
        start = rules.until(ANY_TEXT, lead)
    else:  # beside the tag that opens reasoning, a shorter lexeme would lose
        start = r'"\n"{0,2} ' + (rules.tag(lead) if syntax.reasoning else rules.fixed(lead))
    first = f"{start} {call([each.removeprefix(lead) for each in openings])}"
    others = "" if one_call else f"({rules.fixed(syntax.between_calls)} {call(syntax.call_open)})*"
    return f"{first} {others} {rules.fixed(after)}"
