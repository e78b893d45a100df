name: rope
