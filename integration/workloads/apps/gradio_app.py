"""A Gradio interface."""

import gradio

interface = gradio.Interface(lambda number: 2 * number, "number", "number", api_name="double")
interface.launch(server_name="0.0.0.0", server_port=8000)
