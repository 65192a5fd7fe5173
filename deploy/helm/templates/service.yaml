{{- $these := dict "root" . "component" (include "baton.front" .) }}
{{- $annotations := deepCopy .Values.service.annotations }}
{{- if not .Values.serviceMonitor.enabled }}
{{- $annotations = merge $annotations (dict "prometheus.io/scrape" "true" "prometheus.io/port" "8000" "prometheus.io/scheme" (include "baton.scheme" .)) }}
{{- end }}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "baton.name" . }}
  labels: {{- include "baton.labels" $these | nindent 4 }}
  annotations: {{ toJson $annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "baton.selector" $these | nindent 4 }}
  ports:
    - { name: http, port: {{ int .Values.service.httpPort }}, targetPort: http }
    - { name: grpc, port: {{ int .Values.service.grpcPort }}, targetPort: grpc{{ if not .Values.tlsSecret }}, appProtocol: kubernetes.io/h2c{{ end }} }
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "baton.name" . }}
  labels: {{ merge (include "baton.labels" $these | fromYaml) .Values.serviceMonitor.labels | toJson }}
spec:
  jobLabel: app.kubernetes.io/name # the alerts look for job="baton"
  selector:
    matchLabels: {{- include "baton.selector" $these | nindent 6 }}
  endpoints:
    - port: http
      interval: 10s
      honorLabels: true
      {{- if .Values.tlsSecret }}
      scheme: https
      tlsConfig: { insecureSkipVerify: true } # a pod's address is in no certificate, and a scrape sends nothing secret
      {{- end }}
{{- end }}
