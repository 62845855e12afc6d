"""Serve a saved text classifier over HTTP. It needs the `examples` extra.

    OMP_NUM_THREADS=1 MODEL=jobs gunicorn examples.serve:app --worker-class asgi --workers 2 --preload
    curl 127.0.0.1:8000/predict --json '{"texts": ["pastry chef"], "precision": 0.9}'

With `--preload`, the workers share one copy of the model. It suits a CPU: a forked process cannot use its parent's GPU.
"""

import os

from fastapi import FastAPI, HTTPException
from pydantic import BaseModel, Field

from hf_mixradix import Predictor, warm_up

predictor = Predictor(os.environ["MODEL"])
warm_up(predictor)  # No request then waits for a kernel to compile.
app = FastAPI()


class Query(BaseModel):
    texts: list[str] = Field(max_length=1000)
    top_k: int = Field(5, ge=1, le=100)
    precision: float | None = None
    mask: list[str] | None = None
    """The labels that are allowed."""


@app.post("/predict")
def predict(query: Query) -> list[dict]:  # Not `async`, so that FastAPI runs each request in a thread.
    try:
        return predictor.predict(query.texts, query.top_k, query.precision, mask=query.mask)
    except ValueError as error:
        raise HTTPException(422, str(error)) from error
