# Class descriptions for `pnps fit --descriptions`. Only `name` is required: pnps fills the rest.
#   name      the class, spelt as in your data
#   words     completes "a photo of a ..."
#   group     classes of one group are set against each other
#   features  each completes "which has ..." and "which has no ..."
format: 1
source: model-written (Claude), from the class names alone

classes:
- name: beaver
  words: beaver
  group: aquatic mammals
  features:
  - a flat paddle-shaped tail
  - large orange front teeth
  - a stocky body with brown fur

- name: dolphin
  words: dolphin
  group: aquatic mammals
  features:
  - a beak-like snout
  - a curved dorsal fin
  - smooth grey skin

- name: otter
  words: otter
  group: aquatic mammals
  features:
  - a slender body with sleek wet fur
  - a long tapering tail
  - small front paws

- name: seal
  words: seal
  group: aquatic mammals
  features:
  - short front flippers
  - a round head with large dark eyes
  - a plump mottled body

- name: whale
  words: whale
  group: aquatic mammals
  features:
  - a massive dark body
  - broad tail flukes
  - a spouting blowhole

- name: aquarium_fish
  words: aquarium fish
  group: fish
  features:
  - bright tropical colours
  - delicate flowing fins
  - a small body among water plants

- name: flatfish
  words: flatfish
  group: fish
  features:
  - both eyes on one side
  - a flat oval body
  - sandy mottled camouflage

- name: ray
  words: stingray
  group: fish
  features:
  - wide wing-like fins
  - a long whip-like tail
  - a diamond-shaped body

- name: shark
  words: shark
  group: fish
  features:
  - a tall triangular dorsal fin
  - a pointed snout with sharp teeth
  - a grey torpedo-shaped body

- name: trout
  words: trout
  group: fish
  features:
  - speckled silvery scales
  - a pink stripe along the side
  - a slim olive back

- name: orchid
  words: orchid
  group: flowers
  features:
  - a lip-shaped central petal
  - waxy symmetrical blossoms
  - an arching spray of flowers

- name: poppy
  words: poppy
  group: flowers
  features:
  - papery red or orange petals
  - a small black centre
  - a thin hairy stem

- name: rose
  words: rose
  group: flowers
  features:
  - tightly layered spiral petals
  - a thorny stem
  - serrated dark leaves

- name: sunflower
  words: sunflower
  group: flowers
  features:
  - a large brown seed disc
  - a ring of yellow petals
  - a tall thick stalk

- name: tulip
  words: tulip
  group: flowers
  features:
  - an upright cup-shaped bloom
  - a smooth straight stem
  - long blade-like leaves

- name: bottle
  words: bottle
  group: food containers
  features:
  - a narrow neck
  - a cap or cork
  - a tall glass or plastic body

- name: bowl
  words: bowl
  group: food containers
  features:
  - a deep rounded hollow
  - a wide open top
  - sloping curved sides

- name: can
  words: tin can
  group: food containers
  features:
  - a metal cylinder shape
  - a pull tab
  - a printed wraparound label

- name: cup
  words: cup
  group: food containers
  features:
  - a side handle
  - a small upright body
  - a saucer underneath

- name: plate
  words: plate
  group: food containers
  features:
  - a flat round shape
  - a broad decorated rim
  - a shallow centre

- name: apple
  words: apple
  group: fruit and vegetables
  features:
  - shiny red or green skin
  - a dimple around the stalk
  - a round shape with broad shoulders

- name: mushroom
  words: mushroom
  group: fruit and vegetables
  features:
  - a domed cap
  - a pale upright stalk
  - gills under the cap

- name: orange
  words: orange fruit
  group: fruit and vegetables
  features:
  - dimpled orange peel
  - juicy segments
  - a spherical shape

- name: pear
  words: pear
  group: fruit and vegetables
  features:
  - a narrow top and a wide bottom
  - speckled yellow-green skin
  - a long curved stalk

- name: sweet_pepper
  words: sweet pepper
  group: fruit and vegetables
  features:
  - a blocky lobed shape
  - a thick green stem
  - glossy waxy skin

- name: clock
  words: clock
  group: household electrical devices
  features:
  - a dial with numerals
  - hour and minute hands
  - a round face

- name: keyboard
  words: computer keyboard
  group: household electrical devices
  features:
  - rows of lettered keys
  - a long space bar
  - a flat rectangular body

- name: lamp
  words: lamp
  group: household electrical devices
  features:
  - a lampshade
  - a glowing bulb
  - a slim stand on a base

- name: telephone
  words: telephone
  group: household electrical devices
  features:
  - a handset
  - a coiled cord
  - a number pad or rotary dial

- name: television
  words: television
  group: household electrical devices
  features:
  - a large rectangular screen
  - a dark frame around a picture
  - a boxy cabinet

- name: bed
  words: bed
  group: household furniture
  features:
  - a mattress with blankets
  - pillows
  - a headboard

- name: chair
  words: chair
  group: household furniture
  features:
  - a single seat
  - an upright backrest
  - four thin legs

- name: couch
  words: couch
  group: household furniture
  features:
  - a long upholstered seat
  - padded armrests
  - a row of seat cushions

- name: table
  words: table
  group: household furniture
  features:
  - a wide flat top
  - open space underneath
  - legs at the corners of a board

- name: wardrobe
  words: wardrobe
  group: household furniture
  features:
  - tall hinged doors
  - a tall boxy frame
  - a rail of hanging clothes

- name: bee
  words: bee
  group: insects
  features:
  - yellow and black bands
  - a fuzzy body
  - small transparent wings

- name: beetle
  words: beetle
  group: insects
  features:
  - hard shiny wing cases
  - a domed oval back
  - short antennae

- name: butterfly
  words: butterfly
  group: insects
  features:
  - large colourful wings
  - symmetrical wing patterns
  - clubbed antennae

- name: caterpillar
  words: caterpillar
  group: insects
  features:
  - a long soft segmented body
  - many stubby legs
  - bristles along the back

- name: cockroach
  words: cockroach
  group: insects
  features:
  - a flat reddish-brown body
  - very long thin antennae
  - spiny legs

- name: bear
  words: bear
  group: large carnivores
  features:
  - a bulky body with shaggy dark fur
  - a stubby tail
  - a shoulder hump

- name: leopard
  words: leopard
  group: large carnivores
  features:
  - rosette spots
  - a long spotted tail
  - a lithe golden body

- name: lion
  words: lion
  group: large carnivores
  features:
  - a thick mane
  - a plain tawny coat
  - a tufted tail

- name: tiger
  words: tiger
  group: large carnivores
  features:
  - black stripes on orange fur
  - white cheek fur
  - a ringed tail

- name: wolf
  words: wolf
  group: large carnivores
  features:
  - a grey coat
  - pointed upright ears
  - a long narrow muzzle

- name: bridge
  words: bridge
  group: large man-made outdoor things
  features:
  - a long span over water
  - arches or suspension cables
  - supporting piers

- name: castle
  words: castle
  group: large man-made outdoor things
  features:
  - stone towers
  - battlements
  - thick fortified walls

- name: house
  words: house
  group: large man-made outdoor things
  features:
  - a pitched roof
  - a front door and porch
  - a chimney

- name: road
  words: road
  group: large man-made outdoor things
  features:
  - an asphalt surface
  - painted lane markings
  - edges converging in the distance

- name: skyscraper
  words: skyscraper
  group: large man-made outdoor things
  features:
  - dozens of storeys
  - a glass and steel facade
  - a tall narrow outline

- name: cloud
  words: cloud
  group: large natural outdoor scenes
  features:
  - billowing white shapes
  - soft wispy edges
  - sky filling the frame

- name: forest
  words: forest
  group: large natural outdoor scenes
  features:
  - many tree trunks
  - a dense leafy canopy
  - shaded undergrowth

- name: mountain
  words: mountain
  group: large natural outdoor scenes
  features:
  - rocky peaks
  - a snow-capped summit
  - steep slopes

- name: plain
  words: open plain
  group: large natural outdoor scenes
  features:
  - flat open grassland
  - a low level strip of land
  - wide treeless fields

- name: sea
  words: sea
  group: large natural outdoor scenes
  features:
  - open blue water
  - waves
  - reflections on the water

- name: camel
  words: camel
  group: large omnivores and herbivores
  features:
  - a humped back
  - a long curved neck
  - a sandy coat

- name: cattle
  words: cow
  group: large omnivores and herbivores
  features:
  - short horns
  - a broad wet muzzle
  - a patched or brown hide

- name: chimpanzee
  words: chimpanzee
  group: large omnivores and herbivores
  features:
  - black hair
  - a bare expressive face
  - long arms with hands

- name: elephant
  words: elephant
  group: large omnivores and herbivores
  features:
  - a long trunk
  - large flapping ears
  - wrinkled grey skin

- name: kangaroo
  words: kangaroo
  group: large omnivores and herbivores
  features:
  - powerful hind legs
  - a long thick tail
  - an upright stance with small forearms

- name: fox
  words: fox
  group: medium-sized mammals
  features:
  - reddish-orange fur
  - large pointed ears
  - a white-tipped bushy tail

- name: porcupine
  words: porcupine
  group: medium-sized mammals
  features:
  - long sharp quills
  - a rounded bristly body
  - a blunt dark nose

- name: possum
  words: possum
  group: medium-sized mammals
  features:
  - a white pointed face
  - a pink nose
  - a long hairless tail

- name: raccoon
  words: raccoon
  group: medium-sized mammals
  features:
  - a black mask around the eyes
  - a ringed tail
  - hand-like front paws

- name: skunk
  words: skunk
  group: medium-sized mammals
  features:
  - white stripes on black fur
  - a raised plume-like tail
  - a small black head

- name: crab
  words: crab
  group: non-insect invertebrates
  features:
  - a wide flat shell
  - legs spread sideways
  - eyes on short stalks

- name: lobster
  words: lobster
  group: non-insect invertebrates
  features:
  - a long armoured tail
  - large front claws
  - long whip-like antennae

- name: snail
  words: snail
  group: non-insect invertebrates
  features:
  - a spiral shell
  - a slimy foot
  - two soft tentacles

- name: spider
  words: spider
  group: non-insect invertebrates
  features:
  - eight long thin legs
  - a round abdomen
  - a silk web

- name: worm
  words: worm
  group: non-insect invertebrates
  features:
  - a long legless body
  - fine ring segments
  - moist pinkish skin

- name: baby
  words: baby
  group: people
  features:
  - chubby cheeks
  - a nearly bald head
  - tiny hands

- name: boy
  words: boy
  group: people
  features:
  - short tousled hair
  - a young boyish face
  - a child's t-shirt

- name: girl
  words: girl
  group: people
  features:
  - pigtails or hair ribbons
  - a young girlish face
  - a child's dress

- name: man
  words: man
  group: people
  features:
  - facial hair or stubble
  - broad shoulders
  - a square adult jaw

- name: woman
  words: woman
  group: people
  features:
  - long styled hair
  - make-up or earrings
  - an adult feminine face

- name: crocodile
  words: crocodile
  group: reptiles
  features:
  - long toothy jaws
  - an armoured ridged back
  - a low body at the waterline

- name: dinosaur
  words: dinosaur
  group: reptiles
  features:
  - a huge prehistoric body
  - a long raised neck and tail
  - horns or back plates

- name: lizard
  words: lizard
  group: reptiles
  features:
  - a small slender body
  - four splayed legs
  - a long thin tail

- name: snake
  words: snake
  group: reptiles
  features:
  - a coiled legless body
  - a forked tongue
  - banded smooth scales

- name: turtle
  words: turtle
  group: reptiles
  features:
  - a hard domed shell
  - flippers or stubby legs
  - a small beaked head

- name: hamster
  words: hamster
  group: small mammals
  features:
  - a round fluffy body
  - full cheek pouches
  - golden and white fur

- name: mouse
  words: mouse
  group: small mammals
  features:
  - large round ears
  - a long thin bare tail
  - a tiny grey-brown body

- name: rabbit
  words: rabbit
  group: small mammals
  features:
  - long upright ears
  - a short fluffy tail
  - long hind feet

- name: shrew
  words: shrew
  group: small mammals
  features:
  - a long pointed snout
  - tiny eyes
  - dark velvety fur

- name: squirrel
  words: squirrel
  group: small mammals
  features:
  - a large bushy tail
  - an upright sitting pose
  - a nut in its paws

- name: maple_tree
  words: maple tree
  group: trees
  features:
  - red or orange foliage
  - pointed palmate leaves
  - an oval crown

- name: oak_tree
  words: oak tree
  group: trees
  features:
  - a broad spreading crown
  - a thick gnarled trunk
  - dense dark green foliage

- name: palm_tree
  words: palm tree
  group: trees
  features:
  - long fronds at the top
  - a slender bare trunk
  - coconuts

- name: pine_tree
  words: pine tree
  group: trees
  features:
  - evergreen needles
  - a conical outline
  - tiers of branches

- name: willow_tree
  words: willow tree
  group: trees
  features:
  - long drooping branches
  - a curtain of pale green leaves
  - foliage reaching the ground

- name: bicycle
  words: bicycle
  group: vehicles 1
  features:
  - a thin tubular frame
  - pedals
  - two narrow spoked wheels

- name: bus
  words: bus
  group: vehicles 1
  features:
  - a long boxy body on tyres
  - a row of passenger windows
  - a tall flat windscreen

- name: motorcycle
  words: motorcycle
  group: vehicles 1
  features:
  - an exposed engine
  - a fuel tank and saddle
  - two thick tyres

- name: pickup_truck
  words: pickup truck
  group: vehicles 1
  features:
  - an open cargo bed
  - a short cab
  - a long bonnet with a grille

- name: train
  words: train
  group: vehicles 1
  features:
  - a locomotive
  - a line of carriages
  - railway tracks

- name: lawn_mower
  words: lawn mower
  group: vehicles 2
  features:
  - a low cutting deck
  - a long push handle
  - a grass bag

- name: rocket
  words: rocket
  group: vehicles 2
  features:
  - a pointed nose cone
  - a tall cylindrical body
  - a plume of flame and smoke

- name: streetcar
  words: streetcar
  group: vehicles 2
  features:
  - overhead wires
  - rails set in a street
  - a passenger car with many windows

- name: tank
  words: military tank
  group: vehicles 2
  features:
  - a long gun barrel
  - an armoured turret
  - caterpillar tracks

- name: tractor
  words: tractor
  group: vehicles 2
  features:
  - huge rear wheels
  - an upright exhaust pipe
  - a high driver's seat

# Classes that are not yours but resemble them.
lookalikes:
- walrus
- manatee
- penguin
- eel
- jellyfish
- seahorse
- daisy
- lily
- carnation
- jar
- teapot
- vase
- peach
- tomato
- lemon
- laptop
- radio
- microwave oven
- bench
- bookcase
- ant
- grasshopper
- dragonfly
- cheetah
- hyena
- tunnel
- church
- lighthouse
- desert
- waterfall
- llama
- gorilla
- rhinoceros
- badger
- hedgehog
- scorpion
- shrimp
- slug
- doll
- statue
- salamander
- guinea pig
- chipmunk
- birch tree
- cactus
- scooter
- van
- bulldozer
- forklift
- helicopter
