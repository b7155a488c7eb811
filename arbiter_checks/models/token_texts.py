"""The decoded text of tokens, in a form that is stored as JSON and read without a tokenizer."""

import re
from collections.abc import Mapping, Sequence

MARKUP = re.compile(r"<.+>|\[.+\]")  # such as <tool_call> or [TOOL_CALLS]


def format_text_key(tokens: Sequence[int]) -> str:
    return ",".join(map(str, tokens))


def get_text(texts: Mapping[str, str], tokens: Sequence[int]) -> str:
    """Return the text of one token, or of a prefix of a word. An incomplete UTF-8 sequence is U+FFFD."""
    return texts[format_text_key(tokens)]
