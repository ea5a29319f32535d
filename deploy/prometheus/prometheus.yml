global:
  scrape_interval: 10s
  evaluation_interval: 10s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: latentserve
    authorization:
      credentials_file: /run/latentserve/api-key # an admin's, for the series by key. An empty file gets the rest.
    dns_sd_configs:
      - names: [server, gpu, replica] # the Compose services; a name that is not running has no addresses
        type: A
        port: 8000
