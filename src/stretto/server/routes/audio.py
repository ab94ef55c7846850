"""/v1/audio/transcriptions and /v1/audio/translations."""

from fastapi import APIRouter

router = APIRouter()
