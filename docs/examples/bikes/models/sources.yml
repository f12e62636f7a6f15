version: 2

sources:
  - name: docks
    tables:
      - name: rides
  - name: weather
    tables:
      - name: skies
