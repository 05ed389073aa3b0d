"""The beginnings from which a model writes its own calibration text. Variety is all that they are for."""

import random

from transformers import PreTrainedTokenizerBase

from tailbite.convert.calibration.chat import chat_text

_TOPICS = (
    "the Roman Empire", "photosynthesis", "black holes", "the French Revolution", "jazz", "plate tectonics",
    "the immune system", "inflation", "chess", "the Second World War", "coral reefs", "contract law", "baking bread",
    "neural networks", "Buddhism", "the Olympic Games", "railways", "Renaissance painting", "hurricanes", "elections",
    "prime numbers", "vaccines", "ancient China", "video games", "battleships", "poetry", "football", "migration",
    "organic chemistry", "the Amazon river", "medieval castles", "television drama", "bird song", "databases",
    "electric cars", "free will", "West African kingdoms", "personal finance", "sleep", "the history of India",
)  # fmt: skip
_PROGRAMS = (
    "parse a date", "merge two sorted lists", "serve a web page", "count words in a file", "invert a matrix",
    "find the shortest path in a graph", "validate an address", "cache results", "sum orders by customer",
)  # fmt: skip
_LANGUAGES = ("Python", "C", "JavaScript", "Rust", "Java", "SQL", "Go", "Bash")

_PROSE = (
    "{Topic}\n\n", "{Topic} - an encyclopedia article\n\n", "A short history of {topic}\n\nIn {year},",
    "In {year}, the", "Abstract. We study {topic}", "Chapter {number}\n\n", "Lecture {number}: {Topic}\n",
    "Biography\n\nBorn in {year},", "The film, released in {year},", "The album reached number {number}",
    "The battle began on {number} May {year}, when", "The species is found in", "The town lies {number} km north of",
    "In the {year} season, the team", "He was", "She", "Officials said on Tuesday that", "Review: ",
    "I have been thinking about {topic} lately.", "Once upon a time", '"Why did you come back?" she asked.',
    "Frequently asked questions about {topic}\n\n", "Section {number}. The parties", "Ingredients:\n", "The",
    "According to", "Although", "Dear",
)  # fmt: skip
_TECHNICAL = (
    "# A program to {program}\nimport", "// How to {program}\n#include <", "/** A function to {program}. */\nfunction",
    "def ", "SELECT ", '{{\n  "id": {number},', "<!DOCTYPE html>\n", "| Year | Name |", "## Installation\n\n",
    "Theorem {number}. Let $", "Problem: solve {number}x + 7 = {year}.\nSolution:", "\\begin{{equation}}",
)  # fmt: skip
_FOREIGN = (
    "Die Geschichte der", "En {year}, le gouvernement", "La ciudad de", "Nel {year} la",
    "O objetivo deste", "История города", "{year}年", "中国的", "日本の", "한국의", "في عام {year}",
    "भारत में", "Vuonna {year}", "Pada tahun {year}", "W {year} roku",
)  # fmt: skip
_REQUESTS = (
    "Explain {topic} to a child.", "Write a detailed article about {topic}.", "Write a story that involves {topic}.",
    "What do people get wrong about {topic}?", "Compare {topic} with {other}.", "Write a poem about {topic}.",
    "Write a {language} program to {program}.", "What is {year} divided by {number}? Think step by step.",
    "List {number} facts about {topic} as JSON.", "Erkläre auf Deutsch: {topic}.", "请用中文介绍 {topic}",
    "I have had a hard week. What should I do?", "Draft an email to a colleague about {topic}.",
)  # fmt: skip
# Of every 16 pieces: 8 of prose, 2 technical, 1 foreign, 4 chats and 1 that starts from random tokens.
_ROTA = (_PROSE, _REQUESTS, _PROSE, _TECHNICAL, _PROSE, _REQUESTS, _PROSE, _FOREIGN,
         _PROSE, _REQUESTS, _PROSE, _TECHNICAL, _PROSE, _REQUESTS, _PROSE, None)  # fmt: skip


def openings(tokenizer: PreTrainedTokenizerBase, count: int, vocabulary: int, seed: int) -> list[list[int]]:
    """`count` token sequences, none of them empty."""
    chance, result = random.Random(seed), []
    decks: dict[tuple[str, ...], list[str]] = {}  # dealt without replacement, so that few pieces are varied too
    for index in range(count):
        kind = _ROTA[index % len(_ROTA)]
        if kind is None:
            result.append([chance.randrange(vocabulary) for _ in range(4)])
            continue
        decks[kind] = decks.get(kind) or chance.sample(kind, len(kind))
        topic, other = chance.sample(_TOPICS, 2)
        text = decks[kind].pop().format(
            topic=topic, Topic=topic[0].upper() + topic[1:], other=other, year=chance.randint(1700, 2020),
            number=chance.randint(2, 28), program=chance.choice(_PROGRAMS), language=chance.choice(_LANGUAGES),
        )  # fmt: skip
        result.append(_chat(tokenizer, text) if kind is _REQUESTS else tokenizer(text)["input_ids"])
    return [tokens or [chance.randrange(vocabulary)] for tokens in result]


def _chat(tokenizer: PreTrainedTokenizerBase, request: str) -> list[int]:
    text = chat_text(tokenizer, [{"role": "user", "content": request}], answered=False)
    return tokenizer(text, add_special_tokens=not tokenizer.chat_template)["input_ids"]
