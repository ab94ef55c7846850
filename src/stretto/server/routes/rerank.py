"""/v1/rerank."""

from fastapi import APIRouter

router = APIRouter()
