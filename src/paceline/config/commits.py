"""Writes the commit of each hub repository into an engine's options."""

from collections.abc import Callable

from paceline.config import speculation
from paceline.config.args import EngineArgs
from paceline.config.files import ModelFiles


def pin_commits(args: EngineArgs, meanwhile: Callable[[], object] | None = None) -> None:
    """Replaces branches and tags in `args` with commits, for the model, tokenizer and drafter.

    Every process that gets these options then reads the same files, and so does a restart.
    `meanwhile` runs while the hub answers. It is skipped if a repository is not cached, so that
    a misspelt name fails at once.
    """
    model = ModelFiles(args.model, args.revision, args.download_dir)
    tokenizer = drafter = None
    name, keys = args.tokenizer or args.model, speculation.combine(args)
    if not args.skip_tokenizer_init and (name != args.model or args.tokenizer_revision):
        revision = args.tokenizer_revision
        is_same = (name, revision) == (args.model, args.revision or "main")
        tokenizer = model if is_same else ModelFiles(name, revision, args.download_dir)
    if "model" in keys:
        drafter = ModelFiles(keys["model"], keys.get("revision"), args.download_dir)
    on_hub = [files for files in (model, tokenizer, drafter) if files and files.folder is None]
    if meanwhile and on_hub and all(files.has_local_copy for files in on_hub):
        meanwhile()
    args.revision = model.commit or args.revision
    if tokenizer and tokenizer.commit:
        args.tokenizer_revision = tokenizer.commit
    if drafter and drafter.commit:
        args.speculative_config = (args.speculative_config or {}) | {"revision": drafter.commit}
