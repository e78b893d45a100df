# A model of timm's, with random weights. task.model is its name.
name: timm
