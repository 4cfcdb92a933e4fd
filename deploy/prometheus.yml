global:
  scrape_interval: 5s

scrape_configs:
  - job_name: gatrack
    static_configs:
      - targets: ["gatrack:9464"]
