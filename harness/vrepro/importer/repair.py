"""Undo, outside quotes, what browsers, chat clients and editors do to a shell command."""

import json
import re
import shlex
from dataclasses import dataclass, field

PLACEHOLDER = "\ue000"  # marks <text like this>, which the shell would take for two redirections

SMART_QUOTES = str.maketrans("“”„‟″‘’‚‛′", "\"\"\"\"\"'''''")
_CLOSERS = {"'": "'", '"': '"', "‘": "’‘'", "’": "’‘'", "“": '”“"', "”": '”“"', "„": '“”"', "$'": "'"}
_TOKEN = re.compile(
    r"""(?P<continuation>(?:\\{1,2}|(?<=\s)[\^`])[\s\u200b]*(?:(?<=\s)\#.*)?$)
       |(?P<space>(?<!\S)\\[ \t]+|[^\S\n]+|(?<!\S)`\#[^`]*`|\\[ \t]+(?=--))
       |(?P<invisible>[\u200b-\u200f\u2060\ufeff\u00ad])
       |(?P<comment>(?<![^\s;])\#.*|`{3}\s*$)
       |(?P<json>(?:(?<=[\s=])|^)["“]?\{\s*["“])
       |(?P<quote>\$'|['"‘’“”„])
       |(?P<heredoc>(?<!<)<<-?[ ]*['"\\]?(?P<delimiter>[A-Za-z_]\w*)['"]?)
       |(?P<placeholder><[A-Za-z][\w ./:|-]{0,60}(?<![ ])>(?![&>]))
       |(?P<dash>(?<!\S)(?:[—–−][-—–]?|-[—–])(?=[A-Za-z]))
       |(?P<open>[$=<]\(|\()|(?P<close>\))
       |(?P<plain>\\.|[\w./:,@%+-]+|.)""",
    re.VERBOSE,
)
_IN_DOUBLE_QUOTES = re.compile(r'\\.|\$\([^()]{0,2000}\)|[^\\"$]+|.')
_IN_ANSI_QUOTES = re.compile(r"\\.|[^\\']+|.")
_LONGEST_JSON = 8000


@dataclass
class Statement:
    """One command, built up from the lines that it spans."""

    line: int
    pieces: list[str] = field(default_factory=list)
    quote: str = ""  # the quote that is still open
    depth: int = 0  # of open arrays and substitutions
    operators: int = 0  # unquoted; the parser's recovery from a long run of them is quadratic
    continued: bool = False
    heredocs: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces).strip()

    def add(self, line: str) -> None:
        if not self.quote:
            self.pieces.append(" " if self.continued or not self.depth else "\n")
        elif not self.continued:
            self.pieces.append("\n")
        self.continued, position = False, 0
        while position < len(line):
            position = self._quoted(line, position) if self.quote else self._unquoted(line, position)

    def _unquoted(self, line: str, position: int) -> int:
        token = _TOKEN.match(line, position)
        assert token  # its last alternative takes any character
        sort, text = token.lastgroup, token[0]
        if sort == "json":
            if end := self._bare_json(line, position):
                return end
            sort, text = "plain" if text[0] == "{" else "quote", text[0]
        end = position + len(text)
        self.operators += text[0] in "<>|&;(){}$`"
        if sort == "continuation":
            self.continued, text = True, ""
        elif sort in ("comment", "invisible"):
            text = ""
        elif sort == "space":
            text = " "
        elif sort == "quote":
            self.quote, text = text, text.translate(SMART_QUOTES)
        elif sort == "heredoc":
            self.heredocs.append(token["delimiter"])
            text = " "
        elif sort == "placeholder":
            text = f"'{PLACEHOLDER}{text}'"
        elif sort == "dash":
            text = "--"
        elif sort == "open" and (self.depth or text != "("):
            self.depth += 1
        elif sort == "close" and self.depth:
            self.depth -= 1
        self.pieces.append(text)
        return end

    def _quoted(self, line: str, position: int) -> int:
        if line[position] in _CLOSERS[self.quote]:
            self.pieces.append(line[position].translate(SMART_QUOTES))
            self.quote = ""
            return position + 1
        if self.quote == '"' and line[position] == "\\" and not line[position + 1 :].strip():
            self.continued = True
            return len(line)
        text = line[position]
        if self.quote in ('"', "$'"):
            token = (_IN_DOUBLE_QUOTES if self.quote == '"' else _IN_ANSI_QUOTES).match(line, position)
            text = token[0] if token else text
        elif self.quote != "'" and text == "\\":
            text = line[position : position + 2]
        self.pieces.append(text if self.quote in ("'", '"', "$'") else text.translate(SMART_QUOTES))
        return position + len(text)

    def _bare_json(self, line: str, position: int) -> int:
        """Quote JSON whose outer quotes were lost, or equal its inner ones. Returns its end, or 0."""
        text = line[position : position + _LONGEST_JSON].translate(SMART_QUOTES)
        wrapped = int(text[0] == '"')
        try:
            _, end = json.JSONDecoder().raw_decode(text, wrapped)
        except (ValueError, RecursionError):
            return 0
        if "$" in text[:end] or (wrapped and text[end : end + 1] != '"'):
            return 0
        self.pieces.append(shlex.quote(text[wrapped:end]))
        return position + end + wrapped
