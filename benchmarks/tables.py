"""Formats numbers and prints Markdown tables."""


def format_number(value):
    """Return ``value`` rounded to three significant digits, without an exponent."""
    rounded_value = float(f"{value:.3g}")
    return f"{rounded_value:,.6f}".rstrip("0").rstrip(".")


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*headings):
    """Print the header of a table whose first column is left-aligned and whose other columns are right-aligned."""
    print_row(*headings)
    print("|---|" + "--:|" * (len(headings) - 1))


def print_number_row(row_name, *values, decimals=1):
    print_row(row_name, *(f"{value:.{decimals}f}" for value in values))
