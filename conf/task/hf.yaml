# A model of transformers', with random weights. task.model is its name or its folder.
name: hf
