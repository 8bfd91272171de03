# Class descriptions for `pnps fit --descriptions`. Only `name` is required: pnps fills the rest.
#   name      the class, spelt as in your data
#   words     completes "a photo of a ..."
#   group     classes of one group are set against each other
#   features  each completes "which has ..." and "which has no ..."
format: 1
source: model-written (Claude), from the class names alone

classes:
- name: dress
  words: dress
  group: tops and dresses
  features:
  - a skirt joined to a bodice
  - a knee-length or longer hem
  - a fitted waist

- name: longsleeve
  words: long-sleeved top
  group: tops and dresses
  features:
  - long knitted sleeves
  - a plain pullover front
  - ribbed cuffs

- name: shirt
  words: button-up shirt
  group: tops and dresses
  features:
  - a folded collar
  - a row of buttons down the front
  - a chest pocket

- name: t-shirt
  words: t-shirt
  group: tops and dresses
  features:
  - short sleeves
  - a round collarless neck
  - a printed graphic on thin cotton

- name: hat
  words: hat
  group: legwear and accessories
  features:
  - a brim or visor
  - a rounded crown
  - an opening for the head

- name: pants
  words: pair of pants
  group: legwear and accessories
  features:
  - two long legs
  - a waistband with belt loops
  - a zip fly

- name: shoes
  words: pair of shoes
  group: legwear and accessories
  features:
  - rubber soles
  - laces or straps
  - heels and toe caps

# Classes that are not yours but resemble them.
lookalikes:
- hoodie
- cardigan
- jacket
- blazer
- vest
- jumpsuit
- skirt
- shorts
- swimsuit
- scarf
- gloves
- socks
- handbag
- belt
- helmet
- apron
