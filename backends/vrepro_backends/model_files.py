"""Which of a model's files a dry run reads: its configs, tokenizer and code, and never its weights."""

from fnmatch import fnmatchcase

CODE = "*.py"
SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.tiktoken", "tokenizer.model*", "tiktoken.model", CODE)
WEIGHT_INDEXES = "*.index.json"


def is_small_file(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in SMALL_FILES) and not fnmatchcase(
        name, WEIGHT_INDEXES
    )
