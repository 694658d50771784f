"""A JupyterLab of the tests' own, with its settings and notebooks in one folder."""

import json
import os
import secrets
import subprocess
import sys
import time
from pathlib import Path

SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},
}


def expect(locator):
    from playwright import sync_api

    return sync_api.expect(locator)


class Lab:
    def __init__(self, folder):
        self.folder, self.token = folder, secrets.token_hex(8)

    def __enter__(self):
        home = self.folder / ".home"
        for name, values in SETTINGS.items():
            path = home / "settings" / "@jupyterlab" / f"{name}.jupyterlab-settings"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(values))
        places = [
            "JUPYTER_CONFIG_DIR",
            "JUPYTER_DATA_DIR",
            "JUPYTER_RUNTIME_DIR",
            "JUPYTERLAB_WORKSPACES_DIR",
            "IPYTHONDIR",
        ]
        self.env = (
            os.environ
            | dict.fromkeys(places, str(home))
            | {"JUPYTERLAB_SETTINGS_DIR": str(home / "settings")}
        )
        self.env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{self.env['PATH']}"
        options = [
            "--ip=127.0.0.1",
            "--port=0",
            "--no-browser",
            "--allow-root",
            "--expose-app-in-browser",
            "--JupyterNotebookApp.expose_app_in_browser=True",
        ]
        options += [f"--IdentityProvider.token={self.token}", "--LabApp.extension_manager=readonly"]
        with (home / "log").open("w") as log:
            command = [sys.executable, "-m", "jupyterlab", *options]
            self._server = subprocess.Popen(
                command, cwd=self.folder, env=self.env, stdout=log, stderr=log
            )
        for _ in range(600):
            # The server writes this page once its JSON file is complete.
            if any(home.glob("jpserver-*-open.html")):
                self.url = json.loads(next(home.glob("jpserver-*.json")).read_text())["url"]
                return self
            time.sleep(0.1)
        self.__exit__()
        raise RuntimeError((home / "log").read_text())

    def __exit__(self, *error):
        self._server.terminate()
        self._server.wait(60)

    def write(self, name, *sources):
        blank = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
        notebook = {
            "cells": [{**blank, "source": source} for source in sources],
            "metadata": {"kernelspec": {"name": "python3", "display_name": "Python 3"}},
            "nbformat": 4,
            "nbformat_minor": 4,
        }
        (self.folder / name).write_text(json.dumps(notebook))

    def copy_untrusted(self, name, copy):
        notebook = json.loads((self.folder / name).read_text())
        notebook["metadata"]["changed"] = "so that its signature no longer matches"
        (self.folder / copy).write_text(json.dumps(notebook))

    def open(self, page, name, app="lab"):
        """`app` is "lab" for JupyterLab, or "notebook" for Notebook 7, which shares the server."""
        place = f"lab/workspaces/{secrets.token_hex(4)}/tree" if app == "lab" else "notebooks"
        page.goto(f"{self.url}{place}/{name}?token={self.token}")
        page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status "
            "=== 'idle'"
        )

    def set_theme(self, page, theme):
        self.command(page, "apputils:change-theme", theme=f"JupyterLab {theme}")
        expect(page.locator("body")).to_have_attribute("data-jp-theme-name", f"JupyterLab {theme}")
        expect(page.locator("#jupyterlab-splash")).to_have_count(0)

    def command(self, page, name, **arguments):
        page.evaluate(
            "async ([name, args]) => { await window.jupyterapp.commands.execute(name, args) }",
            [name, arguments],
        )
