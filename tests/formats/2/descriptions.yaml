# Class descriptions for `pnps fit --descriptions`. Only `name` is required: pnps fills the rest.
#   name      the class, spelt as in your data
#   words     completes "a photo of a ..."
#   group     the super-class, whose classes are contrasted with each other
#   features  each completes "which has ..." and "which has no ..."
format: 1
source: built-in attributes

classes:
- name: blue_bar
  words: blue bar
  group: like green square
  features:
  - a streamlined body
  - fuzzy skin
  - a yellow colour

- name: green_square
  words: green square
  group: like green square
  features:
  - pointed ears
  - a flat face
  - a netted rind

- name: red_disc
  words: red disc
  group: like green square
  features:
  - a grid pattern
  - red petals
  - purple petals

# Unknown classes that resemble yours.
lookalikes: []
