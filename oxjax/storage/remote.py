"""Files that several machines share: a Hub repository or a folder, changed one whole commit at a time.

store = HubStore("me/model", require_token(), patience=600)
store.create(private=True)
store.commit(files_in(folder, "checkpoint"), delete=["checkpoint"], message="Step 100")
store.view().download_folder("checkpoint", target)
"""

from oxjax.storage.folder_store import FolderStore
from oxjax.storage.hub import HubStore, require_token
from oxjax.storage.store import Cancelled, Changed, Entry, Missing, Store, Unreachable, View, files_in

__all__ = [
    "Cancelled",
    "Changed",
    "Entry",
    "FolderStore",
    "HubStore",
    "Missing",
    "Store",
    "Unreachable",
    "View",
    "files_in",
    "require_token",
]
