from common.grammar import Grammars


def test_a_token_too_long_for_llguidance_is_left_out():
    grammars = Grammars([b"a", b"a" * 1023, b"a" * 1024, b"<" * 1023, b"b" * 5000], special=[3, 4])
    assert grammars.matcher("start: /a+/").compute_bitmask() == bytes([0b11, 0, 0, 0])
