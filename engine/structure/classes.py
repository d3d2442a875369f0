"""The schema of a pydantic class, with the rules that pydantic checks but leaves out of it."""

import inspect
import re
from typing import Any

from .formats import DATE, HOST, LOCAL_TIME, PORT, URL_TAIL

Json = dict[str, Any]


def class_schema(model: Any) -> Json:
    """Return the JSON schema of a pydantic class. One that overrides `model_json_schema` keeps its own generator."""
    parameter = inspect.signature(model.model_json_schema).parameters.get("schema_generator")
    if parameter is None or parameter.default is parameter.empty:
        return model.model_json_schema()
    generator = type("Generator", (_ExactGenerator, parameter.default), {})
    return model.model_json_schema(schema_generator=generator)


class _ExactGenerator:
    """A mixin for pydantic's `GenerateJsonSchema`, whose methods each turn one kind of core schema into JSON."""

    @property
    def _stock(self) -> Any:
        """This is pydantic's generator, which is not imported here because pydantic is optional."""
        return super()

    def url_schema(self, schema: Json) -> Json:
        return _with_schemes(self._stock.url_schema(schema), schema)

    def multi_host_url_schema(self, schema: Json) -> Json:
        return _with_schemes(self._stock.multi_host_url_schema(schema), schema)

    def datetime_schema(self, schema: Json) -> Json:
        if schema.get("tz_constraint") == "naive":
            return {"type": "string", "pattern": f"^{DATE}T{LOCAL_TIME}$"}
        return self._stock.datetime_schema(schema)

    def decimal_schema(self, schema: Json) -> Json:
        """Allow only a number. pydantic also allows a string, on which the bounds have no hold."""
        stock = self._stock.decimal_schema(schema)
        for choice in stock.get("anyOf", ()):
            if choice.get("type") == "number":
                return choice
        return stock

    def dict_schema(self, schema: Json) -> Json:
        stock = self._stock.dict_schema(schema)
        if schema.get("keys_schema", {}).get("type") == "int":
            return stock | {"propertyNames": {"pattern": "^-?[0-9]+$"}}
        if "patternProperties" in stock:
            return stock | {"additionalProperties": False}
        return stock


def _with_schemes(stock: Json, core_schema: Json) -> Json:
    """Replace a URL's `format` by a pattern, if the class allows only some schemes."""
    schemes = core_schema.get("allowed_schemes")
    if not schemes:
        return stock
    any_scheme = "|".join(map(re.escape, schemes))
    without_format = {keyword: setting for keyword, setting in stock.items() if keyword != "format"}
    return without_format | {"pattern": f"^({any_scheme})://{HOST}{PORT}{URL_TAIL}$"}
