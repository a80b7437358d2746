"""GBNF, against llguidance's own conversion."""

import pytest
from llguidance import gbnf_to_lark

from router.text.grammars import grammar_of
from splitfill import Sampling

ARITHMETIC = """# A sum, and then a word.
root ::= sum tail-end
sum ::= term ("+" term)*
term ::= number | "(" sum ")"
number ::= someDigit{1,3}
someDigit ::= [0-9]
tail-end ::= "sum" | "root" number
"""


def chain(length):
    rules = [f'r{at} ::= "a" r{at + 1}' for at in range(length)]
    return "\n".join(["root ::= r0", *rules, f'r{length} ::= "b"'])


def lines(lark):
    return sorted(line for line in lark.splitlines() if line and not line.startswith("%llguidance"))


@pytest.mark.parametrize("gbnf", [ARITHMETIC, chain(20), 'root ::= a\na ::= "x" root | b\nb ::= "y"'])
def test_gbnf_becomes_the_rules_that_llguidance_makes(gbnf):
    assert lines(grammar_of(Sampling(grammar=gbnf))) == lines(gbnf_to_lark.gbnf_to_lark(gbnf))


def test_a_chain_of_rules_is_converted_in_one_pass(monkeypatch):
    visits, is_terminal = [], gbnf_to_lark.RuleRefNode.is_terminal
    monkeypatch.setattr(gbnf_to_lark.RuleRefNode, "is_terminal", lambda node: visits.append(1) or is_terminal(node))
    grammar_of(Sampling(grammar=chain(500)))
    assert len(visits) == 500
