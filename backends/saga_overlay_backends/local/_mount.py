"""Mounts overlayfs on the root's own path, for the calling process and its children alone.

It runs in a command's supervisor, which has one thread and must start quickly. So it imports
nothing of the library, and little else.
"""

import ctypes
import os
import sys

assert sys.platform == "linux"

# From <linux/sched.h> and <linux/mount.h>.
_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_REC, _MS_SLAVE = 0x4000, 0x80000


def enter(root: str, upper: str, work: str, hidden: str, namespace: str) -> None:
    """The upper has a whiteout called ``hidden``. The ``filename`` of an error says what failed."""
    libc = ctypes.CDLL(None, use_errno=True)

    def check(result: int) -> None:
        if result:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    user, group, step = os.geteuid(), os.getegid(), "make a namespace"
    try:
        check(libc.unshare(_CLONE_NEWNS | (_CLONE_NEWUSER if user else 0)))
        step = "map this user into a namespace"
        maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
        for name, text in maps.items() if user else ():
            with open(f"/proc/self/{name}", "wb", buffering=0) as file:
                file.write(text.encode())
        step = "keep a mount to itself"
        check(libc.mount(None, b"/", None, ctypes.c_ulong(_MS_REC | _MS_SLAVE), None))
        step = "mount overlayfs with its upper layer in TMPDIR"
        # By descriptor, since a comma or a colon in a name would be taken for a separator.
        layers = {"lowerdir": root, "upperdir": upper, "workdir": work}
        options = [f"{key}=/proc/self/fd/{os.open(at, os.O_PATH)}" for key, at in layers.items()]
        options += ["index=off", "metacopy=off", "volatile"]
        options.append("userxattr" if namespace == "user" else "redirect_dir=on")
        place, data = os.fsencode(root), ",".join(options).encode()
        check(libc.mount(b"overlay", place, b"overlay", ctypes.c_ulong(0), data))
        # A mount can succeed, and then be unable to replace a directory.
        step = "replace a directory in overlayfs with its upper layer in TMPDIR"
        os.mkdir(f"{root}/{hidden}")
        os.getxattr(f"{upper}/{hidden}", f"{namespace}.overlay.opaque")
        os.rmdir(f"{root}/{hidden}")
    except OSError as error:
        raise OSError(error.errno, error.strerror, step) from None
