"""Formatting of symbols, products, sums and lines as plain text and LaTeX.

Names are escaped, so a user's name or label is never interpreted as markup.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from enum import IntEnum
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from cvxcases._utils.tables import escape_unprintable

MAX_PRINTED_TERMS = 20  # per sum
MAX_PRINTED_LINES = 20  # per section
LINE_WIDTH = 90  # the character count at which a sum wraps to the next line
GREEK_LETTER_PATTERN = re.compile(
    "alpha|beta|gamma|delta|epsilon|zeta|eta|theta|iota|kappa|lambda|mu|nu|xi|pi|rho|sigma|tau|phi|chi|psi|omega"
    "|Gamma|Delta|Theta|Lambda|Xi|Pi|Sigma|Phi|Psi|Omega"
)
# These are emitted outside \text, where LaTeX, MathJax and KaTeX render them identically.
LATEX_ESCAPES = {char: "\\" + char for char in "_%&#${}"} | {char: "{" + char + "}" for char in "<>|*"}
LATEX_ESCAPES |= {"\\": r"\backslash{}", "^": r"\hat{\ }", "~": r"{\sim}", "`": "{}'"}


class Precedence(IntEnum):
    """The precedence of a formula's outermost operator, which determines where the formula needs parentheses."""

    SUM = 0
    ELEMENTWISE = 1
    PRODUCT = 2
    POWER = 3
    ATOM = 4


class Formula(NamedTuple):
    """A formula as plain text and as LaTeX. It can also be a template with `{}` placeholders, or a separator."""

    text: str
    latex: str
    precedence: Precedence = Precedence.ATOM

    def add_parentheses(self, min_precedence: Precedence) -> Formula:
        """Return this formula in parentheses, or unchanged if its precedence is at least `min_precedence`."""
        if self.precedence >= min_precedence:
            return self
        return Formula("({})", r"\left({}\right)").fill_template(self)

    def fill_template(self, *arguments: Formula) -> Formula:
        """Return this template with its `{}` placeholders replaced by `arguments`."""
        text = self.text.format(*[argument.text for argument in arguments])
        latex = self.latex.format(*[argument.latex for argument in arguments])
        return Formula(text, latex, self.precedence)

    def join_formulas(self, formulas: Sequence[Formula]) -> Formula:
        """Return the concatenation of `formulas`, with this formula as the separator."""
        text = self.text.join(formula.text for formula in formulas)
        latex = self.latex.join(formula.latex for formula in formulas)
        return Formula(text, latex, self.precedence)


COMMA = Formula(", ", r",\ ")
ELLIPSIS = Formula("...", r"\cdots")
EMPTY = Formula("", "")
NUMBER_ONE = Formula("1", "1")
LABEL_TEMPLATE = Formula("{}:", r"{}\colon")
Line = tuple[Formula, Formula]  # a prefix, such as a label, and the formula that follows it


def format_text(text: str) -> Formula:
    """Return `text` as upright text, with unprintable and LaTeX special characters escaped."""
    text = escape_unprintable(text)
    tokens = re.split(f"([{re.escape(''.join(LATEX_ESCAPES))}])", text)
    latex = "".join(LATEX_ESCAPES.get(token, rf"\text{{{token}}}") for token in tokens if token)
    return Formula(text, latex)


def format_symbol(name: str) -> Formula:
    """Return `name` as a mathematical symbol.

    `alpha_min` becomes a Greek letter with a subscript. A name that could be misread as a formula is quoted.
    """
    if name == ".":  # the placeholder for a function's argument
        return Formula(".", r"\,\cdot\,")
    if inverse_match := re.fullmatch(r"(.+)\^(-1|-1/2)", name):
        base, exponent = inverse_match.groups()
        template = Formula("{}^({})", "{}^{{{}}}", Precedence.POWER)
        return template.fill_template(format_symbol(base), Formula(exponent, exponent))
    if selector_match := re.fullmatch(r"I\[(:,[\d:-]+)\]", name):  # columns of the identity matrix
        return Formula(name, f"I_{{{selector_match[1]}}}")

    identifier_match = re.fullmatch(r"([^\W\d_][^\W_]*)(?:_(\w+))?", name)
    if not identifier_match:
        return Formula('"{}"', "{}").fill_template(format_text(name))
    base, subscript = identifier_match.groups()
    if numbered_match := re.fullmatch(r"([A-Za-z])([0-9]+)", name):  # `x1` is typeset as `x_1`
        base, subscript = numbered_match.groups()
    if GREEK_LETTER_PATTERN.fullmatch(base):
        base = "\\" + base
    elif not re.fullmatch("[A-Za-z]", base):
        if not (subscript or "").isdigit():
            return format_text(name)
        base = format_text(base).latex
    if subscript and not re.fullmatch("[0-9]+|[A-Za-z]", subscript):
        subscript = "\\" + subscript if GREEK_LETTER_PATTERN.fullmatch(subscript) else format_text(subscript).latex
    return Formula(name, f"{base}_{{{subscript}}}" if subscript else base)


def format_call(name: str, *arguments: Formula) -> Formula:
    """Return the function call `name(arguments)`."""
    operator = Formula(name, rf"\operatorname{{{name}}}".replace("_", r"\_"))
    return Formula("{}({})", r"{}\left({}\right)").fill_template(operator, COMMA.join_formulas(arguments))


def format_number(value: complex, digits: int = 6) -> Formula:
    """Return `value` to `digits` significant digits, or to 9 if it is an integer."""
    if isinstance(value, complex) and value.imag:
        text = f"({value:.{digits}g})" if value.real else f"{value.imag:.{digits}g}j"
        return Formula(text, text, Precedence.SUM if text[0] == "-" else Precedence.ATOM)
    precision = 9 if value.real % 1 == 0 else digits
    text = f"{value.real + 0:.{precision}g}"  # adding 0 converts -0.0 to 0.0
    latex = re.sub(r"e\+?(-?)0*(\d+)", r" \\cdot 10^{\1\2}", text).replace("inf", r"\infty")
    latex = re.sub(r"^(-?)1 \\cdot ", r"\1", latex)  # omit a mantissa of 1
    return Formula(text, latex)


def format_array(value: np.ndarray) -> Formula:
    """Return all entries of the small vector or matrix `value`."""
    column_separator = Formula(", ", " & ")
    row_separator = Formula("; " if value.ndim > 1 else ", ", r" \\ ")
    rows = []
    for row in value:
        entries = [format_number(entry, digits=4) for entry in np.ravel(row).tolist()]
        rows.append(column_separator.join_formulas(entries))
    return Formula("[{}]", r"\begin{{bmatrix}} {} \end{{bmatrix}}").fill_template(row_separator.join_formulas(rows))


def format_shape(shape: tuple[int, ...]) -> Formula:
    """Return the placeholder for an array with this `shape`, such as `[100-vector]` or `[100x5]`."""
    if len(shape) == 1:
        return format_text(f"[{shape[0]}-vector]")
    dimensions = Formula("x", r" \times ").join_formulas([format_number(size) for size in shape])
    return Formula("[{}]", "[{}]").fill_template(dimensions)


def format_index(key: Any) -> str:
    """Return the array index `key` in Python syntax. A long index array is abbreviated to `...`."""
    if isinstance(key, tuple):
        return ",".join(map(format_index, key))
    if isinstance(key, slice):
        fields = ("" if field is None else str(field) for field in (key.start, key.stop, key.step))
        return ":".join(fields).removesuffix(":")
    return "..." if key is Ellipsis or np.size(key) > 6 else str(np.asarray(key).tolist())


class Product(NamedTuple):
    """The term `coefficient * scalar * array / divisor`, where a factor of None means 1.

    If `array` is None, the term is either a scalar or a scalar that is broadcast to an array.
    """

    coefficient: float = 1.0
    scalar: Formula | None = None
    array: Formula | None = None
    divisor: Formula | None = None

    @classmethod
    def from_formula(cls, formula: Formula | None, is_scalar: bool) -> Product:
        """Return the product whose only factor is `formula`."""
        return cls(scalar=formula) if is_scalar else cls(array=formula)

    def multiply_by(self, other: Product) -> Product:
        """Return the elementwise product of this term and `other`."""
        array = self.array or other.array
        if self.array and other.array:
            left = self.array.add_parentheses(Precedence.POWER)
            right = other.array.add_parentheses(Precedence.POWER)
            array = Formula("{} * {}", r"{} \circ {}", Precedence.ELEMENTWISE).fill_template(left, right)
        scalar = join_factors(self.scalar, other.scalar)
        divisor = join_factors(self.divisor, other.divisor)
        return Product(self.coefficient * other.coefficient, scalar, array, divisor)

    def divide_by(self, other: Product) -> Product:
        """Return the elementwise quotient of this term and `other`. Division by 0 gives a coefficient of NaN."""
        reciprocal = Product(1 / (other.coefficient or float("nan")), scalar=other.divisor, divisor=other.scalar)
        quotient = self.multiply_by(reciprocal)
        if other.array is None:
            return quotient
        fraction = _format_fraction(join_factors(quotient.scalar, self.array), other.array)
        return Product(quotient.coefficient, array=fraction, divisor=quotient.divisor)

    def format_unsigned(self) -> Formula:
        """Return this term without the sign of its coefficient.

        Coefficients such as 1/2, 1/4 and the 1/n of a mean are printed as fractions, but 1/10 is printed as 0.1.
        """
        magnitude = abs(self.coefficient)
        numerator = join_factors(self.scalar, self.array)
        divisor = self.divisor
        n = round(1 / magnitude) if 1e-9 < magnitude < 1 and (numerator or divisor) else 0
        is_unit_fraction = abs(n * magnitude - 1) < 1e-14
        if is_unit_fraction and (n <= 4 or round(magnitude, 6) != magnitude):
            magnitude = 1
            divisor = join_factors(format_number(n), divisor)
        coefficient = None if magnitude == 1 else format_number(magnitude)
        numerator = join_factors(coefficient, numerator) or NUMBER_ONE
        if divisor is None:
            return numerator
        fraction = _format_fraction(numerator, divisor)
        if self.divisor:
            return fraction
        # In LaTeX, a numeric divisor is printed as a leading factor 1/n.
        factor = numerator.add_parentheses(Precedence.PRODUCT)
        return fraction._replace(latex=rf"\frac{{1}}{{{divisor.latex}}} {factor.latex}")


def format_signed_terms(products: list[Product]) -> list[Formula]:
    """Return the terms of the sum of `products`, each with its sign. The first positive term is moved to the front."""
    first_positive = next((index for index, product in enumerate(products) if product.coefficient > 0), 0)
    products = (
        products[first_positive : first_positive + 1] + products[:first_positive] + products[first_positive + 1 :]
    )
    terms = []
    for index, product in enumerate(products[:MAX_PRINTED_TERMS]):
        plus, minus = ("+ {}", "- {}") if index else ("", "-{}")
        sign = minus if product.coefficient < 0 else plus
        term = product.format_unsigned()
        if sign:
            term = Formula(sign, sign, Precedence.SUM).fill_template(term.add_parentheses(Precedence.ELEMENTWISE))
        terms.append(term)
    if len(products) > MAX_PRINTED_TERMS:
        terms.append(Formula("+ {}", "+ {}").fill_template(ELLIPSIS))
    return terms or [format_number(0)]


def format_sum(products: list[Product]) -> Formula:
    """Return the sum of `products` as one formula."""
    terms = format_signed_terms(products)
    return terms[0] if len(terms) == 1 else Formula(" ", " ", Precedence.SUM).join_formulas(terms)


def factor_sum(products: list[Product]) -> Product:
    """Return the sum of `products` as one product. A sign or coefficient common to all terms is factored out."""
    if len(products) < 2:
        return products[0] if products else Product(0)
    magnitudes = {abs(product.coefficient) for product in products}
    common_factor = magnitudes.pop() if len(magnitudes) == 1 else 1
    if all(product.coefficient < 0 for product in products):
        common_factor = -common_factor
    normalized = [product._replace(coefficient=product.coefficient / common_factor) for product in products]
    is_scalar = all(product.array is None for product in products)
    return Product.from_formula(format_sum(normalized), is_scalar)._replace(coefficient=common_factor)


def join_factors(left: Formula | None, right: Formula | None) -> Formula | None:
    """Return the product of `left` and `right` with no operator between them. None means 1."""
    if left is None or right is None:
        return left or right
    template = Formula("{}{}" if left.text.endswith("'") else "{} {}", r"{}\, {}", Precedence.PRODUCT)
    return template.fill_template(left.add_parentheses(Precedence.PRODUCT), right.add_parentheses(Precedence.PRODUCT))


def format_transpose(matrix: Formula) -> Formula:
    """Return the transpose of `matrix`. Two transposes cancel."""
    if matrix.precedence == Precedence.POWER and matrix.text.endswith("'"):
        return Formula(matrix.text[:-1], matrix.latex.removesuffix(r"^\top"))
    return Formula("{}'", r"{}^\top", Precedence.POWER).fill_template(matrix.add_parentheses(Precedence.ATOM))


def _format_fraction(numerator: Formula | None, denominator: Formula) -> Formula:
    """Return `numerator / denominator`. A `numerator` of None means 1."""
    numerator = numerator or NUMBER_ONE
    numerator_text = numerator.add_parentheses(Precedence.PRODUCT).text
    denominator_text = denominator.add_parentheses(Precedence.POWER).text
    latex = rf"\frac{{{numerator.latex}}}{{{denominator.latex}}}"
    return Formula(f"{numerator_text} / {denominator_text}", latex, Precedence.ELEMENTWISE)


def wrap_sum(prefix: Formula, terms: list[Formula]) -> list[Line]:
    """Return the signed `terms` as lines wrapped at `LINE_WIDTH`. Only the first line has `prefix`."""
    lines = [(prefix, terms[0])]
    for term in terms[1:]:
        line_prefix, line = lines[-1]
        if len(line.text) + len(term.text) < LINE_WIDTH:
            lines[-1] = line_prefix, Formula("{} {}", "{} {}").fill_template(line, term)
        else:
            lines.append((EMPTY, Formula("{}", "{{}} {}").fill_template(term)))
    return lines


def truncate_lines(lines: Iterable[Line]) -> list[Line]:
    """Return the first `MAX_PRINTED_LINES` of `lines`, followed by "(and more)" if any are omitted."""
    first_lines = list(islice(lines, MAX_PRINTED_LINES + 1))
    if len(first_lines) <= MAX_PRINTED_LINES:
        return first_lines
    return [*first_lines[:MAX_PRINTED_LINES], (EMPTY, format_text("(and more)"))]


def render_sections(sections: dict[str, list[Line]]) -> Formula:
    """Return `sections`, which maps headings to lines, as one aligned block.

    A section with no lines is omitted. A section with an empty heading is not indented.
    """
    text_lines, latex_lines = [], []
    for heading, lines in sections.items():
        if heading and lines:
            text_lines.append(heading)
            latex_lines.append(rf"\textbf{{{heading}}} &")
        indent = "  " if heading else ""
        prefix_width = max((len(prefix.text) + 1 for prefix, _ in lines if prefix.text), default=0)
        for prefix, formula in lines:
            text_lines.append(indent + prefix.text.ljust(prefix_width) + formula.text)
            latex_lines.append(rf"{{{prefix.latex}}} \quad & {{{formula.latex}}}")
    latex = "$$\\begin{aligned}\n" + " \\\\\n".join(latex_lines) + "\n\\end{aligned}$$"
    return Formula("\n".join(text_lines), latex)
