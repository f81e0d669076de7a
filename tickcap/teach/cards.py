"""Quizzes, flashcards and listings. They need no script, so they work wherever HTML is shown."""

import inspect
import random
import textwrap
from typing import Any

from tickcap.plots import Output, markup

CARD = "border:1px solid #8886;border-radius:6px;margin:.4em 0;padding:.5em .8em"
# No one colour can be read on both white and black, so the site's themes colour these.
RIGHT, WRONG = '<b class="right">Right.</b>', '<b class="wrong">No.</b>'


def card(front: str, back: str) -> str:
    summary = f'<summary style="cursor:pointer">{markup(front)}</summary>'
    return f'<details style="{CARD}">{summary}<p style="margin:.5em 0 0">{back}</p></details>'


def quiz(*questions: tuple[str, dict[str, str]]) -> Output:
    """Each question is `(text, {choice: why})`, with the right choice first. It is then moved."""
    page, dice = "", random.Random(questions[0][0])
    places: list[int] = []  # dealt from a pack, so that the right choice favours no place
    for count, (question, choices) in enumerate(questions, 1):
        marks = [RIGHT] + [WRONG] * len(choices)
        cards = [card(c, f"{marks[at]} {markup(choices[c])}") for at, c in enumerate(choices)]
        places = places or dice.sample(range(6), 6)
        cards.insert(places.pop() % len(cards), cards.pop(0))
        asked = f'<p style="margin:1.2em 0 .4em"><b>{count}. {markup(question)}</b></p>'
        page += f"<div>{asked}{''.join(cards)}</div>"
    return Output({"text/html": f'<div class="quiz">{page}</div>'})


def flashcards(cards: dict[str, str]) -> Output:
    """Cards that show their front, and their back when tapped."""
    page = "".join(card(front, markup(back)) for front, back in cards.items())
    return Output({"text/html": f'<div class="flashcards">{page}</div>'})


def source(thing: Any, first: str = "", last: str = "") -> Output:
    """The real source of a function or class, from the line with `first` to the one with `last`."""
    text = inspect.getsource(getattr(thing, "py_func", thing))
    start = text.rfind("\n", 0, text.index(first)) + 1
    stop = text.index("\n", text.index(last, start)) if last else len(text)
    return Output({"text/markdown": f"```python\n{textwrap.dedent(text[start:stop]).strip()}\n```"})
