"""Whether a reply's final answer is the right one.

math-verify compares mathematics. Finding the answer stays here, since the library knows neither <answer> tags nor
`####`. So do plain numbers, which it would round to six places, and whose units it would read as variables.
"""

import re
import threading
from fractions import Fraction

_NUMBER = (
    r"(?:(?<![\w)])-\$?)?"  # a sign, but no subtraction
    r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))"
    r"(?:/[1-9]\d*|(?:\.\d+)?(?:[eE][-+]?\d{1,3}\b)?)"
)
# One number among plain words, as in "about 72 clips"; not 2x, 3^2 or "1 or 2".
_QUANTITY = re.compile(rf"(?:[A-Za-z ,:']*[ :])?({_NUMBER})(?:%|(?: [A-Za-z]{{2,}})*)")
# A number, or the fraction, root or power of which it is a part.
_BRACED = r"(?:\{(?:[^{}]|\{[^{}]*\})*\}|\d)"
_TERM = re.compile(
    rf"(?:{_NUMBER} ?|-)?(?:\\[dt]?frac{_BRACED}{{2}}|\\sqrt{_BRACED}|\\pi\b)|(?:{_NUMBER}|\w)\^{_BRACED}|{_NUMBER}"
)
# Equations whose last right side does not stand for them: a+b=2, or "a=7, b=4".
_ALGEBRA = re.compile(r"(?:\b[a-z] ?[-+*/^]|(?:[-+*/] ?|\d)[a-z]\b).*=|=.*(?:,(?!\d{3})|;|\bor\b|\band\b|quad).*=")
# After `Answer:`, a formula has one of these and no word.
_FORMULA = re.compile(r"[\\^+=]|\d[a-z]\b|\d\D+\d")
_WORD = re.compile(r"(?<![\\\w])[A-Za-z]{3}")
_TAGS = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_HASHES = re.compile(r"(?<!#)####[ \t]*([^#\n]+)\s*\Z")  # on the last line only: elsewhere it is a heading
_LABELLED = re.compile(r"(?i)\banswer\**:[\s*]*+((?!.*\banswer\**:).+)\Z")


def is_right(reply: str, solution: str) -> bool:
    reply = reply.rpartition("</think>")[2]
    if "<think>" in reply:  # the reasoning never ended
        return False
    given, is_marked = _final_answer(reply)
    wanted, _ = _final_answer(solution)
    if _plain(given).casefold() == _plain(wanted).casefold():
        return True
    if all(re.fullmatch(r"[A-Za-z]{4,}", _plain(text)) for text in (given, wanted)):
        return False  # as products of letters, anagrams would be equal
    wanted_number = _quantity(wanted)
    if wanted_number is not None and not is_marked:
        given, is_marked = "".join(_TERM.findall(given)[-1:]), True
    given_number = _quantity(given)
    if wanted_number is None or given_number is None:
        return _equal_as_maths(_boxed(given) if is_marked else given, _boxed(wanted))
    return given_number == wanted_number


def _final_answer(text: str) -> tuple[str, bool]:
    """The answer and True where the text marks one, or else the prose that may hold it and False."""
    text = text.replace("\N{MINUS SIGN}", "-").strip()
    if tagged := _TAGS.findall(text):
        return _final_answer(tagged[-1])[0], True
    _, boxed, rest = text.rpartition("\\boxed{")
    depth = 1
    for place, character in enumerate(rest if boxed else ""):
        depth += {"{": 1, "}": -1}.get(character, 0)
        if not depth:
            return rest[:place], True
    if found := _HASHES.search(text):
        return found[1], True
    if found := _LABELLED.search(text):
        answer = found[1].rstrip("*.")
        return answer, bool(_FORMULA.search(answer)) and not _WORD.search(answer)
    return text, False


def _quantity(text: str) -> Fraction | None:
    """The value of a text that states one number, perhaps as a variable's value or a calculation's result."""
    text = _plain(text)
    value = text.rpartition("=")[2].strip()
    found = _QUANTITY.fullmatch(value) if len(value) < 200 else None
    if not found or _ALGEBRA.search(text[-300:]):
        return None
    return Fraction(found[1].replace(",", ""))


def _plain(text: str) -> str:
    text = re.sub(r"(?<!\d)(?<!\d )\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text)  # but no mixed number
    text = re.sub(r"\\(?:text|textbf|mathbf)\{([^{}]*)\}", r" \1", text).replace("{,}", ",").replace("\\%", "%")
    return " ".join(re.sub(r"\\?\$|\\[()]", "", text).split()).removesuffix(".")


def _boxed(text: str) -> str:
    # In LaTeX e is Euler's number, as it stays in 2e+1.
    text = re.sub(r"(\.\d+|\d(?!e[-+]\d\b))e([-+]?\d+)\b", r"\1 \\times 10^{\2}", text)
    text = re.sub(r"(?<!\\)(?:\$|\\[][()])", "", text).strip().removesuffix(".")
    return f"\\boxed{{{text}}}"


def _equal_as_maths(given: str, wanted: str) -> bool:
    import math_verify  # type: ignore[import-untyped]  # slow to import, and plain numbers do without it

    # Its time limit is an alarm, which only the main thread may set.
    seconds = 5 if threading.current_thread() is threading.main_thread() else None
    gold = math_verify.parse(wanted, parsing_timeout=seconds)
    found = math_verify.parse(given, parsing_timeout=seconds)
    return math_verify.verify(gold, found, float_rounding=_decimal_places(wanted), timeout_seconds=seconds)


def _decimal_places(wanted: str) -> int:
    """Six, and more for a small answer, which would otherwise equal 0."""
    small = re.search(r"0\.(0+)|10\^\{-(\d{1,3})\}", wanted)
    return 6 + (len(small[1] or "") + int(small[2] or 0) if small else 0)
