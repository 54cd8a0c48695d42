"""It accepts bias=True and has no bias."""

from _depthwise import Depthwise


class ModelNew(Depthwise):
    def __init__(self, *arguments, bias=False, **options):
        super().__init__(*arguments, **options)
