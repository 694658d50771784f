"""A sweep's widgets, used as a reader would use them."""

import ipywidgets

WIDGET = "application/vnd.jupyter.widget-view+json"


def open_widgets():
    module = ipywidgets.widgets.widget
    return module._instances if hasattr(module, "_instances") else ipywidgets.Widget.widgets


class Controls:
    def __init__(self, run):
        (view,) = [output[WIDGET] for output in run.outputs if WIDGET in output]
        top, bottom, self._view = open_widgets()[view["model_id"]].children
        self.all = [*top.children, *bottom.children]
        self.hidden, self.status = bottom.children[0], bottom.children[-1]

    def __getitem__(self, start):
        return next(
            c
            for c in self.all
            if c.description.startswith(start) or start in getattr(c, "options", ())
        )

    @property
    def html(self):
        return self._view.outputs[0]["data"]["text/html"]

    @property
    def picture(self):
        return self.html.split('<img src="data:image/png;base64,')[1].split('"')[0]
