"""The names that people give their columns."""

import re

TEXT = (
    *("text", "sentence", "review", "message", "content", "body", "subject", "title", "comment", "utterance"),
    *("query", "question", "tweet", "description", "document", "summary", "feedback", "anchor"),
)
HEADING = ("subject", "title", "headline")
LABEL = ("label", "labels", "category", "class", "intent", "target", "topic", "sentiment", "tag", "tags", "label_text")
SCORE = ("score", "similarity", "label")
PAIRS = (
    *(("text", "text_pair"), ("text", "pair"), ("text1", "text2"), ("text_a", "text_b"), ("anchor", "positive")),
    *(("sentence1", "sentence2"), ("premise", "hypothesis"), ("question", "sentence"), ("question1", "question2")),
    ("#1_string", "#2_string"),
)
KNOWN = frozenset((*TEXT, *LABEL, *(name for pair in PAIRS for name in pair)))


def plain(name: object) -> str:
    """A column's name without the differences that people do not mean."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())
