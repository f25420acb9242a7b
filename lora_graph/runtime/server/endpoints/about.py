"""What the server says of itself."""

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from lora_graph.runtime.execute.factors import Adapter
from lora_graph.runtime.server.call import Call
from lora_graph.runtime.server.site import Site
from lora_graph.runtime.server.wire import Json
from lora_graph.runtime.tasks.sources import source_limit


async def health(site: Site, call: Call) -> None:
    about = site.model.manifest.model_dump(include={"export_id", "ranks", "precision"})
    await call.reply({"status": "ok", **about})


async def metrics(site: Site, call: Call) -> None:
    await call.reply_text(generate_latest(site.metrics.registry), CONTENT_TYPE_LATEST)


async def models(site: Site, call: Call) -> None:
    await call.reply({"object": "list", "data": [_card(site, x) for x in site.models().values()]})


async def one_model(site: Site, call: Call) -> None:
    name = call.request.scope["path"].removeprefix("/v1/models/")
    await call.reply(_card(site, site.adapter(call, name)))


def longest_input(site: Site) -> int | None:
    manifest = site.model.manifest
    if manifest.encoder_decoder and not manifest.speech:
        return source_limit(manifest)
    if manifest.decoder:
        return site.model.engine.longest
    return manifest.task.max_length if manifest.task else None


def _card(site: Site, adapter: Adapter | None) -> Json:
    return {
        "id": site.name(adapter),
        "object": "model",
        "created": site.started,
        "owned_by": "lora-graph",
        "parent": site.settings.model_name if adapter else None,
        "version": adapter.version if adapter else site.model.manifest.export_id,
        "max_model_len": longest_input(site),
    }
