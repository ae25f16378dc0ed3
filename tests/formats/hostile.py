"""Model files that must be refused, each with the words of its refusal."""

_LAUGHS = "".join(f"    a{at + 1}: &a{at + 1} [{', '.join([f'*a{at}'] * 9)}]\n" for at in range(12))
HOSTILE = {
    "nested": ("odd: " + "[" * 5000 + "]" * 5000, "nested deeper"),
    "aliases": (f"odd:\n  options:\n    a0: &a0 [x, x]\n{_LAUGHS}", "limit of 10,000 values"),
    "duplicate": ("odd:\n  torchvision: vgg11\n  torchvision: alexnet\n", "'torchvision' is on line . and again"),
}
