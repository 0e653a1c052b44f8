"""Texts on which tokenizers tend to disagree: scripts, digits, runs of white space, code and markup."""

TEXTS = (
    "The router sends each token to two of eight experts. It doesn't, and won't, drop any; THEY'LL see.",
    " A space first,  two here,   three here, and one last. ",
    "Tabs\tand\t\tnewlines\n\n\nand Windows lines\r\nend\r\n\r\n",
    "In 2026, 1234567 tokens cost $3.14159 (or 1,000,000.50 at 09:45:07).",
    "def mean(xs):\n    if not xs:\n        return None  # empty\n    return sum(xs) / len(xs)\n",
    'for (int i = 0; i < n; ++i) { y[i] += a * x[i]; }\n\t// <s>old</s> <unk> "quoted" \\n',
    "Straße, déjà vu, niño, Ångström, e\u0301 and \ufb01ne, \u00a0 and \u2014 \u2026",
    "Каждый токен идёт к двум экспертам. Κάθε λέξη μετρά.",
    "每个词元都会送到两位专家那里。日本語のテキスト、한국어 문장도 있다.",
    "كل رمز يذهب إلى خبيرين. כל מילה נספרת. हर शब्द गिना जाता है।",
    "Emoji \U0001f642\U0001f680, mathematics \u2211 \u2264 \u221e, and https://example.org/a_b?c=1&d=2#e",
)
