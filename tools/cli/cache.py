"""`diffusion-lfm cache`: listing or removing what is kept on disk between starts."""

from ...engine import disk_cache


def run(clear: bool) -> int:
    entries = disk_cache.entries()
    megabytes = {name: sum(file.stat().st_size for file in files) / 1e6 for name, files in entries.items()}
    total = f"{len(entries)} entries, {sum(megabytes.values()):.1f} MB"
    if clear:
        disk_cache.remove(entries)
        print(f"Removed {total}, from {disk_cache.folder()}")
        return 0
    for label, name in sorted((disk_cache.label_of(name), name) for name in entries):
        kind = name.partition("-")[0]
        days = disk_cache.idle_days(entries[name])
        print(f"{megabytes[name]:9.1f} MB  {kind:<11}  used {days:2.0f} days ago  {label}")
    print(f"{total}, in {disk_cache.folder()}")
    return 0
