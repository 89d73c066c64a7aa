"""Lets ``python -m hatmatrix`` stand for the command."""

from hatmatrix.cli import program

raise SystemExit(program())
