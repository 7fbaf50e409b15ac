# UNBUILT: no container has been started from this file. docs/reference/operating.md says what is checked.
# The three variables come from deploy/.env.

name: postroom

services:
  postroom:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    environment:
      POSTROOM_STORE: postgresql://postroom@database/postroom
      # Apart from the URL, so that it needs no percent-encoding.
      PGPASSWORD: ${DATABASE_PASSWORD:?set it in deploy/.env}
      POSTROOM_HOSTNAME: ${POSTROOM_HOSTNAME:?set it in deploy/.env}
      POSTROOM_ROUTE: ${POSTROOM_ROUTE:?set it in deploy/.env}
      # On the volume, so that the next container finds the send journal.
      POSTROOM_STATE_DIR: /var/lib/postroom
      POSTROOM_LOG_FORMAT: json
    ports:
      # The API has no TLS.
      - "127.0.0.1:8025:8025"
    volumes:
      - files:/var/lib/postroom
      - drop:/var/spool/postroom
    depends_on:
      database:
        condition: service_healthy
    restart: unless-stopped
    # The answer to a final dot may take ten minutes. Killed before it comes, that mail is unknown.
    stop_grace_period: 11m
    init: true
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

  database:
    image: postgres:15
    environment:
      POSTGRES_USER: postroom
      POSTGRES_PASSWORD: ${DATABASE_PASSWORD:?set it in deploy/.env}
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      # By TCP, since the server that first makes the database listens only on its socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=postroom]
      interval: 5s
      retries: 12
    restart: unless-stopped

volumes:
  files:
  drop:
  database:
