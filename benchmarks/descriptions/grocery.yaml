# Class descriptions for `pnps fit --descriptions`. Only `name` is required: pnps fills the rest.
#   name      the class, spelt as in your data
#   words     completes "a photo of a ..."
#   group     classes of one group are set against each other
#   features  each completes "which has ..." and "which has no ..."
format: 1
source: model-written (Claude), from the class names alone

classes:
- name: Anjou
  words: Anjou pear
  group: apples and pears
  features:
  - a narrow top and a wide bottom
  - matte yellow-green skin
  - a long stalk on a short neck

- name: Granny-Smith
  words: Granny Smith apple
  group: apples and pears
  features:
  - bright green glossy skin
  - tiny white dots
  - a round evenly coloured shape

- name: Pink-Lady
  words: Pink Lady apple
  group: apples and pears
  features:
  - a pink blush over yellow-green skin
  - a heart-shaped sticker
  - a tall oblong shape

- name: Royal-Gala
  words: Royal Gala apple
  group: apples and pears
  features:
  - red stripes over yellow skin
  - a small round shape
  - an orange-red flush

- name: Lemon
  words: lemon
  group: citrus fruit
  features:
  - bright yellow peel
  - pointed ends
  - a small oval shape

- name: Orange
  words: orange fruit
  group: citrus fruit
  features:
  - deep orange peel
  - a medium spherical shape
  - a coarse dimpled surface

- name: Red-Grapefruit
  words: red grapefruit
  group: citrus fruit
  features:
  - a pink blush on yellow-orange peel
  - a large slightly flattened shape
  - red flesh

- name: Cantaloupe
  words: cantaloupe melon
  group: melons
  features:
  - a coarse beige netted rind
  - green grooves from end to end
  - orange flesh

- name: Galia-Melon
  words: galia melon
  group: melons
  features:
  - fine netting on a golden rind
  - a small round shape
  - pale green flesh

- name: Honeydew-Melon
  words: honeydew melon
  group: melons
  features:
  - a smooth bright yellow rind
  - an oval shape
  - faint lengthwise wrinkles

- name: Watermelon
  words: watermelon
  group: melons
  features:
  - a dark green striped rind
  - a very large size
  - red flesh with black seeds

- name: Nectarine
  words: nectarine
  group: red and stone fruit
  features:
  - smooth shiny red skin
  - yellow patches near the stalk
  - a small round shape

- name: Peach
  words: peach
  group: red and stone fruit
  features:
  - soft fuzzy skin
  - a pale pink-orange blush
  - a deep crease down one side

- name: Pomegranate
  words: pomegranate
  group: red and stone fruit
  features:
  - a crown-shaped tip
  - leathery crimson skin
  - a slightly angular shape

- name: Avocado
  words: avocado
  group: tropical fruit
  features:
  - dark pebbly skin
  - a small pear-like shape
  - a button-like stem scar

- name: Kiwi
  words: kiwi fruit
  group: tropical fruit
  features:
  - fuzzy brown skin
  - a small egg shape
  - green flesh with black seeds

- name: Mango
  words: mango
  group: tropical fruit
  features:
  - smooth red and green skin
  - a plump kidney shape
  - fine pale speckles

- name: Papaya
  words: papaya
  group: tropical fruit
  features:
  - a large elongated shape
  - blotchy green and yellow skin
  - shallow lengthwise ridges

- name: Pineapple
  words: pineapple
  group: tropical fruit
  features:
  - a crown of spiky leaves
  - a diamond-patterned rind
  - a barrel shape

- name: Beef-Tomato
  words: beef tomato
  group: peppers and tomatoes
  features:
  - a very large flattened shape
  - ribbed shoulders
  - a wide stem scar

- name: Regular-Tomato
  words: tomato
  group: peppers and tomatoes
  features:
  - a small round shape
  - smooth even red skin
  - a star-shaped calyx

- name: Green-Bell-Pepper
  words: green bell pepper
  group: peppers and tomatoes
  features:
  - glossy dark green skin
  - blocky green lobes
  - a stem the colour of its skin

- name: Orange-Bell-Pepper
  words: orange bell pepper
  group: peppers and tomatoes
  features:
  - glossy orange skin
  - blocky orange lobes
  - a green stem on orange shoulders

- name: Red-Bell-Pepper
  words: red bell pepper
  group: peppers and tomatoes
  features:
  - glossy deep red skin
  - blocky red lobes
  - a thick green stem on red shoulders

- name: Yellow-Bell-Pepper
  words: yellow bell pepper
  group: peppers and tomatoes
  features:
  - glossy yellow skin
  - blocky yellow lobes
  - a green stem on yellow shoulders

- name: Asparagus
  words: bunch of asparagus
  group: green and long vegetables
  features:
  - thin green spears
  - scaly pointed tips
  - a rubber band around the bundle

- name: Aubergine
  words: aubergine
  group: green and long vegetables
  features:
  - glossy dark purple skin
  - a green cap
  - a plump teardrop shape

- name: Cabbage
  words: cabbage
  group: green and long vegetables
  features:
  - tightly packed pale leaves
  - a large round head
  - thick white leaf veins

- name: Cucumber
  words: cucumber
  group: green and long vegetables
  features:
  - a long slim dark green body
  - tight plastic wrap
  - fine lengthwise ridges

- name: Leek
  words: leek
  group: green and long vegetables
  features:
  - a long white shaft
  - flat blue-green leaves
  - a tuft of short roots

- name: Zucchini
  words: zucchini
  group: green and long vegetables
  features:
  - speckled green skin
  - a thick angular stem stub
  - a straight body with a blunt end

- name: Carrots
  words: bag of carrots
  group: roots and bulbs
  features:
  - a bright orange colour
  - long tapering roots
  - fine rings across the skin

- name: Floury-Potato
  words: floury potato
  group: roots and bulbs
  features:
  - rough dusty brown skin
  - a large lumpy shape
  - deep eyes

- name: Solid-Potato
  words: waxy potato
  group: roots and bulbs
  features:
  - thin smooth yellow skin
  - a small oval shape
  - shallow eyes

- name: Sweet-Potato
  words: sweet potato
  group: roots and bulbs
  features:
  - reddish copper skin
  - tapered ends
  - a long uneven shape

- name: Red-Beet
  words: red beet
  group: roots and bulbs
  features:
  - dark purple earthy skin
  - a thin tail root
  - a round body with a trimmed top

- name: Garlic
  words: garlic bulb
  group: roots and bulbs
  features:
  - white papery skin
  - bulging cloves
  - a small squat bulb

- name: Ginger
  words: ginger root
  group: roots and bulbs
  features:
  - knobbly branching fingers
  - ringed beige skin
  - a flat irregular shape

- name: Yellow-Onion
  words: yellow onion
  group: roots and bulbs
  features:
  - golden papery skin
  - a dry pointed neck
  - a round bulb with fine veins

- name: Bravo-Apple-Juice
  words: carton of Bravo apple juice
  group: juice cartons
  features:
  - a Bravo logo above apples
  - a picture of green apples
  - the word äpple

- name: Bravo-Orange-Juice
  words: carton of Bravo orange juice
  group: juice cartons
  features:
  - a Bravo logo above oranges
  - a picture of a cut orange
  - the word apelsin

- name: God-Morgon-Orange-Juice
  words: carton of God Morgon orange juice
  group: juice cartons
  features:
  - a God Morgon logo with oranges
  - a picture of oranges alone
  - orange lettering

- name: God-Morgon-Orange-Red-Grapefruit-Juice
  words: carton of God Morgon orange and red grapefruit juice
  group: juice cartons
  features:
  - a God Morgon logo with two kinds of citrus
  - a picture of orange and red slices
  - two fruit names on the label

- name: God-Morgon-Red-Grapefruit-Juice
  words: carton of God Morgon red grapefruit juice
  group: juice cartons
  features:
  - a God Morgon logo with grapefruit
  - a picture of red grapefruit halves
  - pink-red accents

- name: Tropicana-Apple-Juice
  words: carton of Tropicana apple juice
  group: juice cartons
  features:
  - a Tropicana logo above apples
  - a picture of red and green apples
  - the words pressed apple

- name: Tropicana-Juice-Smooth
  words: carton of Tropicana smooth orange juice
  group: juice cartons
  features:
  - a Tropicana logo above an orange
  - a picture of an orange with a straw
  - the word smooth

- name: Tropicana-Mandarin-Morning
  words: carton of Tropicana Mandarin Morning juice
  group: juice cartons
  features:
  - a Tropicana logo above mandarins
  - a picture of peeled mandarin segments
  - the words mandarin morning

- name: Alpro-Fresh-Soy-Milk
  words: carton of Alpro soy milk
  group: milk cartons
  features:
  - an Alpro logo
  - a picture of a splash of soy drink
  - the word soya

- name: Arla-Ecological-Medium-Fat-Milk
  words: carton of Arla organic medium fat milk
  group: milk cartons
  features:
  - an organic label on a green design
  - the words eko mellanmjölk
  - a drawing of a meadow

- name: Arla-Lactose-Medium-Fat-Milk
  words: carton of Arla lactose-free medium fat milk
  group: milk cartons
  features:
  - the word laktosfri
  - a lactose-free badge
  - the word mjölkdryck

- name: Arla-Medium-Fat-Milk
  words: carton of Arla medium fat milk
  group: milk cartons
  features:
  - green stripes on white
  - the word mellanmjölk
  - a red cow emblem

- name: Arla-Sour-Milk
  words: carton of Arla sour milk
  group: milk cartons
  features:
  - the word filmjölk
  - a blue and white design
  - a tall gable top

- name: Arla-Sour-Cream
  words: carton of Arla sour cream
  group: milk cartons
  features:
  - the word gräddfil
  - a short squat carton
  - a small volume mark

- name: Garant-Ecological-Standard-Milk
  words: carton of Garant organic whole milk
  group: milk cartons
  features:
  - a Garant logo
  - the words ekologisk standardmjölk
  - bold red lettering

- name: Alpro-Blueberry-Soyghurt
  words: carton of Alpro blueberry soy yoghurt
  group: yoghurt cartons
  features:
  - a picture of blueberries
  - an Alpro logo with purple accents
  - a swirl of purple yoghurt

- name: Alpro-Vanilla-Soyghurt
  words: carton of Alpro vanilla soy yoghurt
  group: yoghurt cartons
  features:
  - an Alpro logo with a vanilla flower
  - a picture of soy leaves
  - a swirl of cream-coloured yoghurt

- name: Arla-Mild-Vanilla-Yoghurt
  words: carton of Arla mild vanilla yoghurt
  group: yoghurt cartons
  features:
  - an Arla logo with a vanilla flower
  - the words mild yoghurt vanilj
  - pale yellow accents

- name: Arla-Natural-Yoghurt
  words: carton of Arla natural yoghurt
  group: yoghurt cartons
  features:
  - an Arla logo on a plain design
  - the words yoghurt naturell
  - blue lettering on white

- name: Oatly-Natural-Oatghurt
  words: carton of Oatly natural oat yoghurt
  group: yoghurt cartons
  features:
  - a large Oatly logo
  - hand-drawn block lettering
  - the word havregurt

- name: Valio-Vanilla-Yoghurt
  words: carton of Valio vanilla yoghurt
  group: yoghurt cartons
  features:
  - a Valio logo
  - a picture of vanilla pods
  - the word vanilj in large letters

- name: Yoggi-Vanilla-Yoghurt
  words: carton of Yoggi vanilla yoghurt
  group: yoghurt cartons
  features:
  - a rounded Yoggi logo
  - a picture of a large vanilla blossom
  - a bright yellow design

# Classes that are not yours but resemble them.
lookalikes:
- Fuji apple
- quince
- lime
- clementine
- pomelo
- pumpkin
- apricot
- plum
- persimmon
- fig
- coconut
- banana
- chili pepper
- cherry tomato
- broccoli
- lettuce
- celery
- spring onion
- parsnip
- turnip
- radish
- red onion
- carton of pineapple juice
- carton of cranberry juice
- carton of almond milk
- carton of chocolate milk
- carton of whipping cream
- carton of raspberry yoghurt
- tub of cottage cheese
