# A team's services on one machine, and a runner that trains every night. See docs/deploying.md.
name: trimtab

x-image: &image
  image: trimtab:cpu
  pull_policy: never
  init: true
  restart: unless-stopped

x-quiet: &quiet
  DO_NOT_TRACK: "1"
  MLFLOW_DISABLE_TELEMETRY: "true"
  MLFLOW_MODEL_CATALOG_URI: ""
  PREFECT_SERVER_ANALYTICS_ENABLED: "false"
  PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT: "false"

x-s3: &s3
  AWS_ACCESS_KEY_ID: trimtab
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?set S3_SECRET}
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"
  AWS_ENDPOINT_URL: http://s3:8333
  MLFLOW_S3_ENDPOINT_URL: http://s3:8333

x-patient: &patient {interval: 5s, start_period: 3m}

services:
  postgres:
    image: postgres:18
    restart: unless-stopped
    environment:
      POSTGRES_USER: trimtab
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}
    configs: [{source: databases, target: /docker-entrypoint-initdb.d/databases.sql}]
    volumes: [postgres:/var/lib/postgresql]
    healthcheck: {<<: *patient, test: [CMD, pg_isready, --host=127.0.0.1, --username=trimtab]}

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    command: server -s3 -master.telemetry=false -volume.max=0 -master.volumeSizeLimitMB=1024
    environment: *s3
    volumes: [s3:/data]
    ports: [127.0.0.1:8333:8333]
    healthcheck: {<<: *patient, test: [CMD, wget, -qO-, "http://127.0.0.1:8333/healthz"]}

  buckets:
    <<: *image
    build: {context: .., dockerfile: infra/Dockerfile, target: cpu}  # Other services use this image too.
    restart: "no"
    environment: *s3
    command:
      - python
      - -c
      - |
        import boto3
        s3 = boto3.client("s3")
        for name in {"models", "data"} - {each["Name"] for each in s3.list_buckets()["Buckets"]}:
            s3.create_bucket(Bucket=name)
    depends_on: {s3: {condition: service_healthy}}

  mlflow:
    <<: *image
    command: mlflow server --host 0.0.0.0 --port 5000 --artifacts-destination s3://models
    environment:
      <<: [*quiet, *s3]
      MLFLOW_BACKEND_STORE_URI: postgresql+psycopg2://trimtab:${POSTGRES_PASSWORD}@postgres/mlflow
      MLFLOW_SERVER_ALLOWED_HOSTS: mlflow:5000,localhost:5000,127.0.0.1:5000
    ports: [127.0.0.1:5000:5000]
    depends_on:
      postgres: {condition: service_healthy}
      buckets: {condition: service_completed_successfully}
    healthcheck:
      <<: *patient
      test: [CMD, python, -c, "import httpx; httpx.get('http://127.0.0.1:5000/health')"]

  prefect:
    <<: *image
    command: prefect server start --host 0.0.0.0 --port 4200 --analytics-off
    environment:
      <<: *quiet
      PREFECT_SERVER_API_AUTH_STRING: trimtab:${PREFECT_PASSWORD:?set PREFECT_PASSWORD}
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://trimtab:${POSTGRES_PASSWORD}@postgres/prefect
      PREFECT_UI_API_URL: /api
      PREFECT_UI_STATIC_DIRECTORY: /tmp/ui
    ports: [127.0.0.1:4200:4200]
    depends_on: {postgres: {condition: service_healthy}}
    healthcheck:
      <<: *patient
      test: [CMD, python, -c, "import httpx; httpx.get('http://127.0.0.1:4200/api/health')"]

  runner:
    <<: *image
    command: [trimtab, schedule, --cron, "${CRON:-0 2 * * *}"]
    user: ${WORKSPACE_OWNER:-1000:1000}
    environment:
      <<: *s3
      HF_HOME: /workspace/.trimtab/huggingface
      MLFLOW_TRACKING_URI: http://mlflow:5000
      PREFECT_API_AUTH_STRING: trimtab:${PREFECT_PASSWORD}
      PREFECT_API_URL: http://prefect:4200/api
      TRIMTAB_WEBHOOK_URL: ${TRIMTAB_WEBHOOK_URL:-}
      USER: trimtab
    volumes: ["${WORKSPACE:?set WORKSPACE to the absolute path of a workspace}:/workspace"]
    stop_grace_period: 1m
    depends_on:
      mlflow: {condition: service_healthy}
      prefect: {condition: service_healthy}

  vllm:
    <<: *image
    profiles: [gpu]
    image: trimtab:cuda
    build: {context: .., dockerfile: infra/Dockerfile, target: cuda}
    command: trimtab serve models:/${MODEL:-trimtab-agent}@champion --host 0.0.0.0 --follow 60
    working_dir: /tmp
    environment:
      MLFLOW_TRACKING_URI: http://mlflow:5000
    ports: [127.0.0.1:8000:8000]
    shm_size: 8gb
    gpus: all
    depends_on: {mlflow: {condition: service_healthy}}

configs:
  databases:
    content: CREATE DATABASE mlflow; CREATE DATABASE prefect;

volumes:
  postgres:
  s3:
