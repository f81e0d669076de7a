"""What the chapters teach with: checks, claims, quizzes, flashcards, sliders and real source."""

from tickcap.teach.cards import flashcards, quiz, source
from tickcap.teach.checks import function, number
from tickcap.teach.sliders import Control, slider
from tickcap.teach.words import claims, count, ranges, share

__all__ = [
    "Control",
    "claims",
    "count",
    "flashcards",
    "function",
    "number",
    "quiz",
    "ranges",
    "share",
    "slider",
    "source",
]
