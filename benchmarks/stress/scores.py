"""Prints figures beside their targets, and remembers whether one was missed."""


class Scores:
    def __init__(self) -> None:
        self.missed = False

    def note(self, name: str, figure: object) -> None:
        print(f"{name:56}{figure}", flush=True)

    def judge(self, name: str, figure: object, target: str, holds: bool) -> None:
        self.missed |= not holds
        self.note(name, f"{figure!s:24} target: {target}{'' if holds else '  MISSED'}")
