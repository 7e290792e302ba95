"""Files laid out as the amdgpu driver's are."""


def driver_paths(folder):
    """What to set in `vrepro.gpus`."""
    return {"_KFD_NODES": folder / "kfd", "_DRM": folder / "drm", "_DEV": folder / "dev"}


def make_driver(folder, used_gib=(0,) * 8, device_id=0x75A3, compute_units=256):
    """A CPU, and a GPU for each entry of `used_gib`."""
    for name in ("kfd/0", "dev/dri"):
        (folder / name).mkdir(parents=True)
    (folder / "kfd/0/properties").write_text("simd_count 0\ndrm_render_minor 0\n")
    (folder / "dev/kfd").touch()
    for number, used in enumerate(used_gib):
        minor = 128 + 8 * number
        properties = {"simd_count": 4 * compute_units, "device_id": device_id, "drm_render_minor": minor}
        properties |= {"gfx_target_version": 90500, "unique_id": (0xAB00 + number) << 48}
        (node := folder / f"kfd/{number + 1}").mkdir()
        (node / "properties").write_text("".join(f"{name} {value}\n" for name, value in properties.items()))
        (device := folder / f"drm/renderD{minor}/device").mkdir(parents=True)
        (device / "mem_info_vram_used").write_text(f"{int(used * 2**30)}\n")
        (device / "mem_info_vram_total").write_text(f"{288 << 30}\n")
        (folder / f"dev/dri/renderD{minor}").touch()
    return driver_paths(folder)
