{{- if eq .Values.layout "separate" }}
{{- $these := dict "root" . "component" "scheduler" }}
{{- $withScheduler := merge (dict "hasScheduler" true) . }}
{{- $values := .Values.separate.scheduler }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "baton.name" . }}-scheduler
  labels: {{- include "baton.labels" $these | nindent 4 }}
spec:
  replicas: 1
  progressDeadlineSeconds: {{ add .Values.startupSeconds .Values.drainSeconds 30 }}
  # A new scheduler is ready once it has workers, and they stay with the old one for as long as that runs.
  strategy: { type: Recreate }
  selector:
    matchLabels: {{- include "baton.selector" $these | nindent 6 }}
  template:
    metadata:
      labels: {{- include "baton.selector" $these | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      {{- include "baton.pod" $withScheduler | nindent 6 }}
      nodeSelector: {{ toJson $values.nodeSelector }}
      tolerations: {{ toJson $values.tolerations }}
      containers:
        - name: scheduler
          args:
            - scheduler
            {{- include "baton.commonFlags" . | nindent 12 }}
            {{- include "baton.schedulerFlags" . | nindent 12 }}
          resources: {{ toJson $values.resources }}
          {{- include "baton.container" $withScheduler | nindent 10 }}
          {{- include "baton.frontPortsAndProbes" . | nindent 10 }}
---
# What workers dial. The scheduler is not ready until they have.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "baton.name" . }}-fleet
  labels: {{- include "baton.labels" (dict "root" . "component" "fleet") | nindent 4 }}
spec:
  publishNotReadyAddresses: true
  selector: {{- include "baton.selector" $these | nindent 4 }}
  ports:
    - { name: cluster, port: 50053, targetPort: cluster }
{{- end }}
