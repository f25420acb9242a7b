"""Bodies of the type multipart/form-data, in which clients upload a file."""

import math
from typing import Any

from python_multipart import create_form_parser
from python_multipart.multipart import Field, File

from lora_graph.runtime.server.errors import invalid

_MOST_FIELDS, _LONGEST_TEXT = 64, 64 << 10
_ADVICE = "Send multipart/form-data, with the audio as `file`."


def parse_form(content_type: str, body: bytes) -> dict[str, Any]:
    """Files as bytes, and other fields as text. Those named `x[]` gather in a list `x`."""
    parts: list[tuple[str, str | bytes]] = []

    def add(name: bytes | None, value: str | bytes) -> None:
        parts.append(((name or b"").decode(), value))
        if len(parts) > _MOST_FIELDS or (isinstance(value, str) and len(value) > _LONGEST_TEXT):
            raise invalid(
                f"A form may have {_MOST_FIELDS} fields, of {_LONGEST_TEXT:,} characters."
            )

    def add_text(field: Field) -> None:
        add(field.field_name, (field.value or b"").decode())

    def add_file(file: File) -> None:
        file.file_object.seek(0)
        add(file.field_name, file.file_object.read())

    if not content_type.startswith("multipart/form-data"):
        raise invalid(f"The body is not a form. {_ADVICE}")
    try:
        headers, in_memory = (
            {"Content-Type": content_type.encode()},
            {"MAX_MEMORY_FILE_SIZE": math.inf},
        )
        parser = create_form_parser(headers, add_text, add_file, in_memory)
        parser.write(body)
        parser.finalize()
    except ValueError as error:
        raise invalid(f"The form cannot be read ({str(error)[:200]}). {_ADVICE}") from error
    fields: dict[str, Any] = {}
    for name, value in parts:
        if name.endswith("[]"):
            fields[name[:-2]] = [own for other, own in parts if other == name]
        elif value != "":
            fields[name] = value
    return fields
