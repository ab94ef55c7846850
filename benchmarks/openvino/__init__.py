"""The OpenVINO GenAI peer."""
