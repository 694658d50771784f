"""Any text, in a form that pdflatex sets with no package and whatever the font encoding."""

import functools
import re
import unicodedata

from matplotlib.font_manager import FontProperties

from nbtime import units
from nbtime.render.tables import page_fitting

#: Stands for a character that the standard fonts lack. It gets the code point and the character.
MISSING = r"\nbtimechar"
MISSING_DEFINITION = rf"\providecommand{{{MISSING}}}[2]{{[U+#1]}}"
_GREEK = (
    "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi o pi rho varsigma "
    "sigma tau upsilon varphi chi psi omega"
)
_CAPITALS = "A B Gamma Delta E Z H Theta I K Lambda M N Xi O Pi P - Sigma T Upsilon Phi X Psi Omega"
_SYMBOLS = (
    "µ mu × times · cdot ± pm ÷ div ≥ geq ≤ leq ≠ neq ≈ approx ∞ infty ∝ propto → rightarrow "
    "← leftarrow ↔ leftrightarrow ↑ uparrow ↓ downarrow ⇒ Rightarrow √ surd ∑ Sigma ∏ Pi ∂ partial "
    "∇ nabla ∆ Delta ∈ in ⊗ otimes ⊕ oplus ⊙ odot ∘ circ • bullet ℓ ell ϵ epsilon ϕ phi † dagger"
).split()
_LETTERS = "ß ss æ ae Æ AE œ oe Œ OE ø o Ø O ł l Ł L ı i … ldots".split()
_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0323\u0327",
        "`'^~=u.\"rHvdc", strict=True)
)  # fmt: skip


def _alphabet(first: str, names: str) -> dict[str, str]:
    return {
        chr(ord(first) + offset): name if len(name) == 1 else rf"$\{name}$"
        for offset, name in enumerate(names.split())
    }


_SPELLINGS = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"},
    # After a row's end these would be read as its options.
    **{"[": "{[}", "]": "{]}", "*": "{*}"},
    **{'"': r"{\ttfamily\char34}", "`": "{}`", "–": "--", "—": "---", "−": "$-$"},
    **{"‘": "{}`", "’": "'", "“": "{}``", "”": "''", "°": r"$^\circ$"},
    **{digit: f"$^{unicodedata.digit(digit)}$" for digit in "⁰¹²³⁴⁵⁶⁷⁸⁹"},
    **{digit: f"$_{unicodedata.digit(digit)}$" for digit in "₀₁₂₃₄₅₆₇₈₉"},
    **_alphabet("α", _GREEK),
    **_alphabet("Α", _CAPITALS),
    **{sign: rf"$\{name}$" for sign, name in zip(_SYMBOLS[::2], _SYMBOLS[1::2], strict=True)},
    **{sign: rf"\{name}{{}}" for sign, name in zip(_LETTERS[::2], _LETTERS[1::2], strict=True)},
}
#: matplotlib ships TeX's own font.
_FONT = FontProperties(family=["cmr10"], style="normal", weight="normal", stretch="normal")
#: In em. The standard fonts hold no wider sign than a W or an arrow.
_WIDEST_SIGN = 1.05
_WIDTHS = {"×": 0.78, "µ": 0.61, "–": 0.5, "−": 0.78, "_": 0.5, " ": 0.36, "…": 1.35}
_WIDTHS |= {"<": 0.78, ">": 0.78, "Æ": 1.05, '"': 0.53}


@functools.cache
def _spelling(character: str) -> str:
    if character in _SPELLINGS or character.isascii():
        return _SPELLINGS.get(character, character)
    parts = unicodedata.normalize("NFKD", character)
    base, marks = parts[0], parts[1:]
    if base.isascii() and base.isalpha() and marks and all(mark in _ACCENTS for mark in marks):
        text = r"\i" if base == "i" and marks[0] not in "\u0323\u0327" else base
        for mark in marks:
            text = f"\\{_ACCENTS[mark]}{{{text}}}"
        return text
    if parts != character and all(part.isascii() or part in _SPELLINGS for part in parts):
        return "".join(map(_spelling, parts))
    return f"{MISSING}{{{ord(character):04X}}}{{{character if character.isprintable() else ''}}}"


def clean(text: str) -> str:
    return unicodedata.normalize("NFC", units.printable(text)).strip()


def escaped(text: str) -> str:
    """The text as LaTeX. Hyphens and quotes that follow each other stay apart, as typed."""
    runs = re.split(r"(?<=[-–—])(?=[-–—])|(?<=['’,])(?=['’,])", text)
    return "{}".join("".join(map(_spelling, run)) for run in runs)


@functools.cache
def _width(character: str) -> float:
    if character in _WIDTHS:
        return _WIDTHS[character]
    if character.isascii():
        # Kerning can add a little.
        return 1.02 * page_fitting.advance(character, _FONT)
    if _spelling(character).startswith(MISSING):
        return width(f"[U+{ord(character):04X}]")
    parts = unicodedata.normalize("NFKD", character)
    letters = [part for part in parts if not unicodedata.combining(part)]
    return sum(_width(part) if part.isascii() else _WIDEST_SIGN for part in letters)


def width(text: str) -> float:
    """The text's width in em, in LaTeX's standard font."""
    return sum(map(_width, text))
