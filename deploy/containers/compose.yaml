# A coordinator and two sites on one machine. docs/deployment.md has the commands that set them up.
name: fedslide

x-daemon: &daemon
  image: fedslide:cpu
  build:
    context: ../..
    dockerfile: deploy/containers/Dockerfile
    target: cpu
  restart: unless-stopped
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 20s

services:
  coordinator:
    <<: *daemon
    command: [coordinator, run, /state/coordinator]
    volumes: ["coordinator-state:/state", "coordinator-cache:/cache", "coordinator-counter:/counter"]
    networks: [north, south]
    expose: ["8443"]

  north:
    <<: *daemon
    command: [site, run, /state/site]
    volumes: ["north-state:/state", "north-cache:/cache", "north-counter:/counter", "${NORTH_DATA:-./north}:/data:ro"]
    networks: [north]

  south:
    <<: *daemon
    command: [site, run, /state/site]
    volumes: ["south-state:/state", "south-cache:/cache", "south-counter:/counter", "${SOUTH_DATA:-./south}:/data:ro"]
    networks: [south]

# Each site shares a network with the coordinator alone.
networks:
  north:
  south:

volumes:
  coordinator-state:
  coordinator-cache:
  coordinator-counter:
  north-state:
  north-cache:
  north-counter:
  south-state:
  south-cache:
  south-counter:
