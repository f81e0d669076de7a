"""What the chapters teach with: checks, claims, quizzes, flashcards, sliders and real source."""

# ruff: noqa: F401  (these imports are the public names)
from tickcap.teach.cards import flashcards, quiz, source
from tickcap.teach.checks import function, number
from tickcap.teach.sliders import Control, slider
from tickcap.teach.words import claims, count, ranges, share
