"""A task's system prompt, which is either its own field or the first of its messages."""

from pathlib import Path

from treadle.core.messages import text_of
from treadle.core.task import Task, opening_messages


def system_prompt_of(task: Task) -> str:
    messages = opening_messages(task)
    return text_of(messages[0]) if messages and messages[0]["role"] == "system" else ""


def with_system_prompt(task: Task, text: str) -> Task:
    """Empty text leaves the task without one."""
    prompt = task.prompt
    if task.system_prompt is None and isinstance(prompt, list) and prompt and prompt[0]["role"] == "system":
        prompt = prompt[1:]
    return task.model_copy(update={"system_prompt": text or None, "prompt": prompt})


def read_prompt(path: str) -> str:
    """The file's text, without the newline that ends its last line."""
    try:
        raw = Path(path).expanduser().read_bytes()
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        raise ValueError(f"cannot read the system prompt in {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"the system prompt in {path} is not UTF-8 text; save the file as UTF-8") from None
    if not text.strip() or "\0" in text:
        raise ValueError(f"{path} holds no system prompt: it is empty, or is not text")
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n")
